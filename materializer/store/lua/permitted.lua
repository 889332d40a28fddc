-- The commands that the user may not run, of the calls in ARGV. One that this server lacks does not count.
local denied = {}
for _, call in ipairs(ARGV) do
  local words = {}
  for word in string.gmatch(call, '[^ |]+') do words[#words + 1] = word == 'K' and KEYS[1] or word end
  local is_known, is_permitted = pcall(redis.acl_check_cmd, unpack(words))
  if is_known and not is_permitted then denied[#denied + 1] = string.match(call, '[^ ]+') end
end
return denied
