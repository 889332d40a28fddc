-- Gives one writer the right to send a memory's next revision.
-- Returns 'reserved', 'stale' if the memory has changed since it was read, or 'taken'.
local root, reservation = unpack(KEYS)
local stamp, place, holder, fresh_ms, hold_ms, keep_ms = unpack(ARGV)
if redis.call('GETRANGE', root, 0, 7) ~= stamp then return 'stale' end
local held_place, held_by, until_ms = unpack(redis.call('HMGET', reservation, 'place', 'holder', 'until_ms'))
-- It lapses only once the replica has applied all that the log held after the holder's last chance to send.
if held_place == place and held_by ~= holder and tonumber(fresh_ms) <= tonumber(until_ms) then return 'taken' end
local now_ms = redis.call('TIME')[1] * 1000
redis.call('HSET', reservation, 'place', place, 'holder', holder, 'until_ms', string.format('%.0f', now_ms + hold_ms))
redis.call('PEXPIRE', reservation, keep_ms)
return 'reserved'
