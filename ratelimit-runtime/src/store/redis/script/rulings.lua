-- Saves each ruling whose version is still the one that the replica saw, and returns those that are new to it.
-- ARGV: the replica's mark; then for each ruling an id, the version seen, its value, and how long it matters.
local mark_key, values, versions, expiries = unpack(KEYS)
local call, PAGE = redis.call, 500
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- The epoch tells a replica that the server has lost all that it had.
local mark = call('MGET', mark_key)[1]
local epoch, latest = time[1] * 1000000 + time[2], 0
if mark then
  epoch, latest = struct.unpack('<dd', mark)
end
local since = 0
if mark and string.sub(mark, 1, 8) == string.sub(ARGV[1], 1, 8) then
  since = struct.unpack('<d', ARGV[1], 9)
end

for _, id in ipairs(call('ZRANGEBYSCORE', expiries, '-inf', now, 'LIMIT', 0, PAGE)) do
  call('HDEL', values, id)
  call('ZREM', versions, id)
  call('ZREM', expiries, id)
end

local saved, rows, lifetime = {}, {}, math.max(call('PTTL', mark_key), 0)
local function tell(id, version)
  rows[#rows + 1] = { id, tonumber(version), call('HGET', values, id) }
end

for first = 2, #ARGV, 4 do
  local id, span = ARGV[first], tonumber(ARGV[first + 3])
  local current = tonumber(call('ZSCORE', versions, id))
  if current and current ~= tonumber(ARGV[first + 1]) then
    saved[#saved + 1] = 0
    tell(id, current)
  else
    latest, lifetime, saved[#saved + 1] = latest + 1, math.max(lifetime, span), 1
    call('HSET', values, id, ARGV[first + 2])
    call('ZADD', versions, latest, id)
    call('ZADD', expiries, now + span, id)
    mark = struct.pack('<dd', epoch, latest)
    call('SET', mark_key, mark, 'PX', lifetime)
    for index = 2, 4 do
      call('PEXPIRE', KEYS[index], lifetime)
    end
  end
end

local page = call('ZRANGEBYSCORE', versions, since + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, PAGE)
for first = 1, #page, 2 do
  tell(page[first], page[first + 1])
end
local has_more = #page == 2 * PAGE
return { has_more and struct.pack('<dd', epoch, page[#page]) or mark or '', has_more and 1 or 0, saved, rows }
