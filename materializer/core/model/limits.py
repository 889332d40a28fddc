"""Every limit on input and on the size of a step. `docs/reference/limits.md` lists the same values."""

# One event. Past these it is refused by `publish` and quarantined by a worker.
CONTENT_BYTES = 512 * 1024
NAME_CHARACTERS = 1024  # Each name, ID and label.
SOURCES = 1024
SUBJECTS = 1024
INVALIDATES = 1024
MERGES = 256
EMBEDDING_DIMENSIONS = 16_384
RECORD_BYTES = 990_000  # Leaves room for the key under Kafka's default message size.
LINE_CHARACTERS = 8 * 1024 * 1024  # Room for the largest event with every character escaped.

# One Avro container file. Past these the file is refused.
AVRO_BLOCK_BYTES = 128 * 1024 * 1024  # Stored or expanded. Writers aim at 16 to 64 kB by default.
AVRO_HEADER_BYTES = 4 * 1024 * 1024
AVRO_SCHEMA_TYPES = 2000  # With every reference expanded. Our own schema has under 100.
AVRO_SCHEMA_DEPTH = 12

# Writes that cannot join yet. Past these a write is quarantined as `buffer_full`.
BUFFERED_PER_GENERATION = 100_000
BUFFERED_PER_REVISION = 10_000
OPEN_GENERATIONS = 1024  # Of one memory: the live one and those that wait for its forget.

# One commit, so that no call holds Redis for long. Work past these goes into the next commit.
COMMIT_WEIGHT = 500  # An event weighs 1, plus 1 for each source, subject, merge and invalidated revision.
COMMIT_BYTES = 2 * 1024 * 1024
CASCADE_STEP = 1000  # Memories and revisions that one step of a cascade visits.
COLLECTION_STEP = 250  # Tombstones and invalidations that one step collects.
INLINE_BYTES = 4096  # Of a memory's root record. Past this its rows move to a hash of their own.

# Root records that a worker keeps, so that it need not fetch them again.
CACHE_BYTES = 64 * 1024 * 1024  # Its shards share this equally.
CACHE_SECONDS = 60  # Then it starts empty, so it does not keep content that another worker has erased.

# Sources that a read checks while a cascade is open. Past this the read searches forward from the cascade,
# and says `unproven` if that fails too.
READ_WALK = 4096

# Going through a large memory, to export it, verify it or send it to a peer.
SCANNED_ROWS = 128  # Rows that one Redis call looks through.
BODIES_PER_CALL = 16  # Contents and embeddings that one Redis call fetches.
VERIFY_STEP = 2048  # Revisions and sources that the background verifier checks while events wait.
REPAIR_STEP_CALLS = 256  # Reads that a worker makes in a second to answer its peers.
REPAIR_STEP_BYTES = 8 * 1024 * 1024  # It also stops for that second once it has sent this much.

# The client and what it is fed.
PAGE = 1000  # Items in one page of a listing or a history, and hits of one search.
PAGE_BYTES = 64 * 1024 * 1024  # A page ends early past this. 100 of the largest contents fit.
FEED_CHANGES = 1_000_000  # Kept for consumers. One that falls further behind has to check all that it holds.

# Replicas and what they exchange.
REPLICAS = 256  # Names in the membership, evicted ones included, and senders that one beacon acknowledges.
SAMPLED_RECORDS = 32_768  # Distinct records between two marks. Past this a sample of them is compared.
ASKS = 100  # Memories that one record asks peers for. A replica sends at most one such record a second.
SNAPSHOT_FRAME_BYTES = 4 * 1024 * 1024  # A bundle of facts takes under a third of this.

# Both HTTP servers.
HTTP_REQUEST_BYTES = 64 * 1024  # Room for the three longest names, percent-encoded.
HTTP_REQUEST_SECONDS = 5  # For a request to arrive.
HTTP_BYTES_PER_SECOND = 100_000  # A body gets one more second for each this many bytes.
HTTP_IDLE_SECONDS = 120  # Longer than the usual scrape interval.
HTTP_PIPELINED = 128  # Requests on one connection that wait for their answers.
HTTP_STORE_CALLS = 5  # Single reads, probes and statuses that use Redis at once.
HTTP_UNSENT_BYTES = 8 * 1024 * 1024  # On one connection. Room for the largest content, escaped.

# The HTTP server of `serve`.
API_BODY_BYTES = 8 * 1024 * 1024  # Room for the largest content with every character escaped.
API_CONNECTIONS = 512
API_CALLS = 64  # Requests of one kind that run at once.
API_READS = 100  # Memories in one `get_many`. As many of the largest contents fit in PAGE_BYTES.
API_WAIT_SECONDS = 30  # For a receipt. Proxies commonly give up after 60.

# A worker's HTTP server.
HTTP_CONNECTIONS = 256  # Past this the one that has been silent longest is closed.
LOOP_STALL_SECONDS = 60  # Then `/livez` fails. A loop that hits every timeout takes far less.
