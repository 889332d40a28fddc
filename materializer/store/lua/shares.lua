-- The IDs in a range of the catalog with their shares of the digest, or one hash of those and the fences.
local catalog, fences = unpack(KEYS)
local root_prefix, low, high, wants_list = unpack(ARGV)
local ID_BYTES, FENCE_BYTES = 36, 44

local found = {}
for _, id in ipairs(redis.call('ZRANGEBYLEX', catalog, '(' .. low, '[' .. high)) do
  -- After the stamp and the array's header: a byte string's tag, its length, and the share.
  local start = redis.call('GETRANGE', root_prefix .. id, 10, 26)
  found[#found + 1] = id
  found[#found + 1] = string.sub(start, 2, 1 + string.byte(start))
end
if wants_list == '1' then return found end

-- Lua compares strings by locale, so go by bytes. An ID is padded with zeros.
local function compare(fence, bound)
  for i = 1, ID_BYTES do
    local difference = string.byte(fence, i) - (string.byte(bound, i) or 0)
    if difference ~= 0 then return difference end
  end
  return 0
end
local function past(id) return id .. string.rep('\0', ID_BYTES - #id) .. '\255' end
local blocks = redis.call('ZRANGEBYLEX', fences, '(' .. past(low), '[' .. past(high))
local first = redis.call('ZREVRANGEBYLEX', fences, '[' .. past(low), '-', 'LIMIT', 0, 1)
local all = (first[1] or '') .. table.concat(blocks)
for at = 1, #all, FENCE_BYTES do
  local fence = string.sub(all, at, at + FENCE_BYTES - 1)
  if compare(fence, low) > 0 and compare(fence, high) <= 0 then found[#found + 1] = fence end
end
return redis.sha1hex(table.concat(found))
