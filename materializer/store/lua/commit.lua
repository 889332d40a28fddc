-- Applies one unit of work, if nothing that it was based on has changed.
--
-- Redis does not roll back a script that fails midway, so every check comes before the first write. Values
-- are opaque strings here: Lua's numbers cannot hold a 64-bit revision or offset.
--
-- Returns 'done', 'stale' if something that was read has changed, or 'lost' if the worker lost ownership.
--
-- KEYS has the fixed keys, then the keys that were read, then every other key that a check or a write names.
local meta, owners, positions, heard, totals, audit, audit_sizes, feed, to_index = unpack(KEYS, 1, 9)
local FIRST_STAMPED, STAMP_BYTES, STAMP_END, ID_BYTES, KEYS_PER_CALL = 10, 8, '7', 36, 1000
local expected_meta, stamps, digest_change, audit_entry, audit_bytes, audit_age_ms = unpack(ARGV, 1, 6)
local own_stamp, changed_ids, ids_to_index, feed_changes, keys_read, lengths = unpack(ARGV, 7, 12)
local call, rest, at = redis.call, ARGV, 13

-- When the rest are too many for one request, they come joined in one argument, after a list of their lengths.
-- A length of -1 stands for the next of the arguments after that one.
if lengths ~= '' then
  local joined, sub, last = ARGV[at], string.sub, 0
  rest = cjson.decode(lengths)
  for i = 1, #rest do
    local length = rest[i]
    if length < 0 then
      at = at + 1
      rest[i] = ARGV[at]
    else
      rest[i], last = sub(joined, last + 1, last + length), last + length
    end
  end
  at = 1
end

local function take(count)
  at = at + count
  return unpack(rest, at - count, at - 1)
end

if call('GET', meta) ~= expected_meta then return 'lost' end

local moves = {}
for i = 1, tonumber((take(1))) do
  local partition, token, previous, new = take(4)
  local current = call('HGET', positions, partition) or ''
  if current == new then return 'done' end -- A position holds its commit's stamp: this is a second run.
  if current ~= previous or call('HGET', owners, partition) ~= token then return 'lost' end
  moves[partition] = new
end

-- The keys that were read: first one for each stamp, then those that were absent. MGET would be slower, since
-- Lua hashes every byte of a string.
local last_stamped, found = FIRST_STAMPED + #stamps / STAMP_BYTES - 1, {}
for i = FIRST_STAMPED, last_stamped do
  found[i - FIRST_STAMPED + 1] = call('GETRANGE', KEYS[i], '0', STAMP_END)
end
if table.concat(found) ~= stamps then return 'stale' end
local last_read = FIRST_STAMPED + keys_read - 1
for from = last_stamped + 1, last_read, KEYS_PER_CALL do
  if call('EXISTS', unpack(KEYS, from, math.min(from + KEYS_PER_CALL - 1, last_read))) > 0 then return 'stale' end
end

for i = 1, tonumber((take(1))) do
  local key, low, high, count = take(4)
  if call('ZLEXCOUNT', key, low, high) ~= tonumber(count) then return 'stale' end
end

while at <= #rest do
  local first = at + 1
  at = first + rest[at]
  call(unpack(rest, first, at - 1))
end

if digest_change ~= '' then
  local old, new = call('HGET', totals, 'digest') or '', {}
  for i = 1, #digest_change do
    new[i] = bit.bxor(string.byte(old, i) or 0, string.byte(digest_change, i))
  end
  call('HSET', totals, 'digest', string.char(unpack(new)))
end

if changed_ids ~= '' then
  local count = call('HINCRBY', totals, 'changes', #changed_ids / ID_BYTES)
  local place, oldest = string.format('%.0f', count), string.format('%.0f', math.max(0, count - feed_changes))
  call('XADD', feed, 'MINID', oldest, place .. '-0', own_stamp, changed_ids)
  for from = 1, #ids_to_index, ID_BYTES do
    call('ZADD', to_index, 'NX', place, string.sub(ids_to_index, from, from + ID_BYTES - 1))
  end
end

local time = call('TIME')
local now_ms = time[1] .. string.format('%03d', math.floor(time[2] / 1000))

if audit_entry ~= '' then
  call('XADD', audit, '*', 'deliveries', audit_entry)
  call('RPUSH', audit_sizes, now_ms .. ' ' .. #audit_entry)
end
local size, entries = call('HINCRBY', totals, 'audit_bytes', #audit_entry), call('LLEN', audit_sizes)
-- A lowered limit is reached over several commits. Size alone never drops the newest entry.
for i = 1, math.min(entries, 256) do
  local added_ms, bytes = string.match(call('LINDEX', audit_sizes, 0), '(%d+) (%d+)')
  local is_over = size > tonumber(audit_bytes) and entries > 1
  if not is_over and now_ms - added_ms <= tonumber(audit_age_ms) then break end
  call('LPOP', audit_sizes)
  size, entries = call('HINCRBY', totals, 'audit_bytes', '-' .. bytes), entries - 1
  call('XTRIM', audit, 'MAXLEN', entries)
end

for partition, new in pairs(moves) do
  call('HSET', heard, partition, now_ms)
  call('HSET', positions, partition, new)
end
return 'done'
