-- Brings one memory's entry in the search index in line with its root, unless that has changed meanwhile.
-- The keys after the first four are the tenant's other vector sets.
local root, to_index, vector_sets, target = unpack(KEYS, 1, 4)
local id, stamp, set_name, vector, attributes, quantization = unpack(ARGV, 1, 6)
if redis.call('GETRANGE', root, 0, 7) ~= stamp then return end
for i = 5, #KEYS do
  redis.call('VREM', KEYS[i], id)
  if redis.call('EXISTS', KEYS[i]) == 0 then redis.call('ZREM', vector_sets, ARGV[i + 2]) end
end
if vector ~= '' and redis.call('VGETATTR', target, id) ~= attributes then
  -- A set that was made at format level 1 refuses a quantized vector.
  if type(redis.pcall('VADD', target, 'FP32', vector, id, quantization, 'SETATTR', attributes)) == 'table' then
    redis.call('VADD', target, 'FP32', vector, id, 'NOQUANT', 'SETATTR', attributes)
  end
  redis.call('ZADD', vector_sets, 0, set_name)
end
redis.call('ZREM', to_index, id)
