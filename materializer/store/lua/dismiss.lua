-- Takes records out of quarantine. After the action, ARGV has each one's ID and the partition it holds, if any.
local quarantine, holds, actions = unpack(KEYS)
redis.call('XADD', actions, '*', 'action', ARGV[1])
for i = 2, #ARGV, 2 do
  local partition = ARGV[i + 1]
  if redis.call('XDEL', quarantine, ARGV[i]) == 1 and partition ~= '' then
    if redis.call('HINCRBY', holds, partition, -1) == 0 then redis.call('HDEL', holds, partition) end
  end
end
