-- Runs a batch of operations atomically, on the server's clock. `wire.rs` has the formats.
--
-- The arithmetic mirrors `algorithm/`, and a differential test holds the two together. Numbers
-- are doubles, so all stay below 2^53, and none goes through `tostring`, which keeps 14 digits.

local FIXED, SLIDING, BUCKET, CONCURRENCY = 0, 1, 2, 3
local SPEND, SETTLE, RESET, RELEASE, RENEW, PROBE = 1, 2, 3, 4, 5, 6 -- and 0 only reads
local EXACT, LONGEST_REFILL = 2 ^ 52, 3660 * 86400 * 1000000

local call, pack, take, format = redis.call, struct.pack, struct.unpack, string.format
local unpack = unpack
local floor, fmod, max, min = math.floor, math.fmod, math.max, math.min

local time = call('TIME')
local now = time[1] * 1000000 + time[2]

-- The quotient and remainder of a * b / c, for c below 2^46. A quotient above 2^53 is rounded.
-- `%` is quicker than `fmod`, and exact below EXACT.
local function mul_div(a, b, c)
  local product = a * b
  if product < EXACT then
    local rest = product % c
    return (product - rest) / c, rest
  end
  -- Long multiplication, by six bits of b at a time.
  local part = fmod(a, c)
  local quotient, rest = 0, 0
  for shift = 48, 0, -6 do
    local sum = rest * 64 + part * fmod(floor(b / 2 ^ shift), 64)
    rest = fmod(sum, c)
    quotient = quotient * 64 + (sum - rest) / c
  end
  return quotient + (a - part) / c * b, rest
end

-- A usage is a list: algorithm, length, window, pace, and then `length` numbers from DATA on.
--   fixed window    start, count
--   sliding window  latest grant and count of each segment, oldest first
--   token bucket    time, tokens lacking then, and `window`ths of one more
--   concurrency     leases held
-- `pace` is a sliding window's segment, or the tokens that a bucket gains in `window`.
local ALGORITHM, LENGTH, WINDOW, PACE, DATA = 1, 2, 3, 4, 5
local HEADER_BYTES = 19

local formats = setmetatable({}, {
  __index = function(formats, length)
    formats[length] = '<BHdd' .. string.rep('d', length)
    return formats[length]
  end,
})

local function encode(usage)
  local length = usage[LENGTH]
  if length > 3 then
    return pack(formats[length], unpack(usage, 1, DATA - 1 + length))
  end
  -- Arguments beyond the format are ignored, and this is quicker than `unpack`.
  return pack(formats[length], usage[1], length, usage[3], usage[4], usage[5], usage[6], usage[7])
end

local function fresh(algorithm, window, pace)
  local length = algorithm == SLIDING and 0 or algorithm == BUCKET and 3 or 2
  return { algorithm, length, window, pace, now, 0, 0 }
end

local function drop_segments(usage, first, numbers)
  for index = first, DATA - 1 + usage[LENGTH] - numbers do
    usage[index] = usage[index + numbers]
  end
  usage[LENGTH] = usage[LENGTH] - numbers
end

-- Takes tokens and `window`ths of a token from what a bucket lacks.
local function refill(usage, tokens, fraction)
  tokens, fraction = usage[6] - tokens, usage[7] - fraction
  if fraction < 0 then
    tokens, fraction = tokens - 1, fraction + usage[WINDOW]
  end
  if tokens < 0 then
    tokens, fraction = 0, 0
  end
  usage[6], usage[7] = tokens, fraction
end

local function expire(usage)
  local algorithm, window = usage[ALGORITHM], usage[WINDOW]
  if algorithm == BUCKET then
    if now > usage[5] then
      refill(usage, mul_div(now - usage[5], usage[PACE], window))
      usage[5] = now
    end
  elseif algorithm == FIXED then
    if now >= usage[5] + window then
      usage[6] = 0
    end
  else
    local gone = 0
    while gone < usage[LENGTH] and now >= usage[DATA + gone] + window do
      gone = gone + 2
    end
    if gone > 0 then
      drop_segments(usage, DATA, gone)
    end
  end
end

local function used(usage)
  local algorithm = usage[ALGORITHM]
  if algorithm == BUCKET then
    return usage[7] > 0 and usage[6] + 1 or usage[6]
  elseif algorithm == CONCURRENCY then
    return usage[5]
  end
  local count = 0
  for index = DATA + 1, DATA + usage[LENGTH], 2 do
    count = count + usage[index]
  end
  return count
end

local function spend(usage, permits)
  local algorithm, last = usage[ALGORITHM], DATA - 2 + usage[LENGTH]
  if algorithm ~= SLIDING then
    if algorithm == FIXED and usage[6] == 0 then
      usage[5] = now
    end
    usage[6] = usage[6] + permits
  elseif last >= DATA and usage[last] >= now - now % usage[PACE] then
    usage[last], usage[last + 1] = max(usage[last], now), usage[last + 1] + permits
  else
    usage[last + 2], usage[last + 3], usage[LENGTH] = now, permits, usage[LENGTH] + 2
  end
end

local function refund(usage, permits, granted_at, lacked, granted_pace, granted_by)
  local algorithm, window, pace = usage[ALGORITHM], usage[WINDOW], usage[PACE]
  if algorithm == BUCKET then
    local since = { BUCKET, 3, window, pace, granted_at, lacked, 0 }
    expire(since)
    if since[6] >= permits then
      refill(usage, permits, 0)
    else
      refill(usage, since[6], since[7])
    end
    return
  end
  local carried = granted_by ~= algorithm and now < granted_at + window
  for index = DATA, DATA - 2 + usage[LENGTH], 2 do
    local at = usage[index]
    if algorithm == FIXED and (carried or granted_at >= at) then
      usage[6] = max(usage[6] - permits, 0)
    elseif algorithm == SLIDING and at >= granted_at
        and (carried or min(at - at % pace, at - at % granted_pace) <= granted_at) then
      usage[index + 1] = usage[index + 1] - permits
      if usage[index + 1] <= 0 then
        drop_segments(usage, index, 2)
      end
      return
    end
  end
end

local function bound_debt(usage)
  if usage[ALGORITHM] == BUCKET then
    local most = mul_div(LONGEST_REFILL, usage[PACE], usage[WINDOW])
    if usage[6] >= most then
      usage[6], usage[7] = most, 0
    end
  end
end

local function adapt(usage, algorithm, window, pace)
  if usage[ALGORITHM] ~= algorithm then
    local permits = used(usage)
    usage = fresh(algorithm, window, pace)
    if permits > 0 then
      spend(usage, permits)
    end
  elseif algorithm == BUCKET then
    local fraction, rest = mul_div(usage[7], window, usage[WINDOW])
    usage[7] = rest > 0 and fraction + 1 or fraction
    if usage[7] == window then
      usage[6], usage[7] = usage[6] + 1, 0
    end
  end
  usage[WINDOW], usage[PACE] = window, pace
  bound_debt(usage)
  expire(usage)
  return usage
end

-- Milliseconds, rounded up, until the key is back at its full allowance.
local function time_to_live(usage)
  local idle_at
  if usage[ALGORITHM] == BUCKET then
    idle_at = usage[5] + (usage[6] * usage[WINDOW] + usage[7]) / usage[PACE]
  else
    idle_at = usage[DATA - 2 + usage[LENGTH]] + usage[WINDOW]
  end
  local ttl = (idle_at - now) / 1000 + 2
  ttl = ttl - ttl % 1
  -- The server is slow to format a number itself. '%d' is safe only within 32 bits.
  return ttl < 2 ^ 31 and format('%d', ttl) or ttl
end

-- The lease is added before any is removed, or a server that is out of memory would not object.
local function hold(key, lease, lifetime)
  call('ZADD', key, now + lifetime, lease)
  if call('PTTL', key) < lifetime / 1000 then
    call('PEXPIRE', key, floor(lifetime / 1000) + 2)
  end
  call('ZREMRANGEBYSCORE', key, '-inf', now)
end

local stored = call('MGET', unpack(KEYS))
-- By key: its usage so far in this batch, and the last encoding of it if it must be written.
local usages, changed = {}, {}

local function load(index, algorithm, window, pace, keeps_rule)
  local key = KEYS[index]
  if algorithm == CONCURRENCY then
    return { algorithm, 1, window, pace, call('ZCOUNT', key, now + 1, '+inf') }
  end
  local usage, value = usages[key], stored[index]
  if not usage and value then
    usage = { take(formats[(#value - HEADER_BYTES) / 8], value) }
    expire(usage)
  elseif not usage then
    usage = fresh(algorithm, window, pace)
  end
  if not keeps_rule and (usage[ALGORITHM] ~= algorithm or usage[WINDOW] ~= window or usage[PACE] ~= pace) then
    usage = adapt(usage, algorithm, window, pace)
    changed[key] = encode(usage)
  end
  usages[key] = usage
  return usage
end

local input, position, first = ARGV[1], 1, 0
local reply, replies = { pack('<d', now) }, 1
-- Of the operation in hand, by entry.
local loaded, costs, leases = {}, {}, {}

while first < #KEYS do
  local operation, entries
  operation, entries, position = take('<BH', input, position)
  local spent = operation == SPEND
  for entry = 1, entries do
    local algorithm, capacity, window, pace, permits
    algorithm, capacity, window, pace, permits, position = take('<Bdddd', input, position)
    local usage = load(first + entry, algorithm, window, pace, operation == SETTLE)
    loaded[entry], costs[entry] = usage, permits
    spent = spent and used(usage) + permits <= capacity
    if algorithm == CONCURRENCY then
      leases[entry], position = take('c16', input, position)
    elseif operation == SETTLE then
      local granted_at, lacked, granted_pace, granted_by, settled
      granted_at, lacked, granted_pace, granted_by, settled, position = take('<ddddd', input, position)
      if settled < permits then
        refund(usage, permits - settled, granted_at, lacked, granted_pace, granted_by)
      elseif settled > permits then
        spend(usage, settled - permits)
        bound_debt(usage)
      end
    end
  end
  replies = replies + 1
  reply[replies] = spent and '\1' or '\0'
  for entry = 1, entries do
    local key, usage = KEYS[first + entry], loaded[entry]
    local is_timed = usage[ALGORITHM] ~= CONCURRENCY
    if is_timed then
      if spent then
        spend(usage, costs[entry])
      elseif operation == RESET then
        usage = fresh(usage[ALGORITHM], usage[WINDOW], usage[PACE])
        usages[key] = usage
      end
    elseif spent or operation == RENEW then
      hold(key, leases[entry], usage[WINDOW])
      usage[5] = usage[5] + 1
    elseif operation == RELEASE then
      call('ZREM', key, leases[entry])
    elseif operation == PROBE then
      -- Reads succeed on a replica, and on a server that is out of memory. Only a write tells.
      call('SET', key, '', 'PX', 1000)
      call('DEL', key)
    end
    replies = replies + 1
    reply[replies] = encode(usage)
    if is_timed and (spent or operation == SETTLE or operation == RESET) then
      changed[key] = reply[replies]
    end
  end
  first = first + entries
end

-- One command sets both the value and its expiry, so no failure leaves a key that lives for ever.
for key, value in pairs(changed) do
  local usage = usages[key]
  if used(usage) > 0 then
    call('SET', key, value, 'PX', time_to_live(usage))
  else
    call('DEL', key)
  end
end

return table.concat(reply)
