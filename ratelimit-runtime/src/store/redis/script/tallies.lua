-- The first part of the script: one counter's arithmetic. It mirrors `algorithm/`, and a
-- differential test holds the two together. Numbers are doubles, so all stay below 2^53, and none
-- goes through `tostring`, which keeps 14 digits.

local FIXED, SLIDING, BUCKET, CONCURRENCY, CALENDAR = 0, 1, 2, 3, 4
local READ, SPEND, RESET, CHARGE, SETTLE, HOLD, RELEASE, TAKE_AHEAD = 0, 1, 2, 3, 4, 5, 6, 7
local EXACT, LONGEST_REFILL, HOUR = 2 ^ 52, 3660 * 86400 * 1000000, 3600 * 1000000
local LATE, AHEAD_LIFETIME, MOST_RETIRED, NOBODY = 2000000, 2000000, 8, string.rep('\0', 8)
local RULE, TALLY, HOLDING, SEGMENT, SEGMENT_BYTES = '<Bc8ddd', '<c33ddddc8dI4c0I4', '<c8dd', '<dd', 16
local FIRST_TALLY = '<Bdc33ddddc8dI4c0I4'

local call, pack, take, format, pcall, type = redis.call, struct.pack, struct.unpack, string.format, pcall, type
local floor, fmod, max, min, sub = math.floor, math.fmod, math.max, math.min, string.sub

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

-- One table for each rule, so that rules compare by identity.
local rules = {}

local function rule_of(bytes)
  local rule = rules[bytes]
  if not rule then
    local algorithm, id, capacity, window, pace = take(RULE, bytes)
    local low, high = take('<I4I4', id)
    local period = high * 2 ^ 13 + floor(low / 2 ^ 19)
    assert(algorithm <= CALENDAR and period >= 1 and capacity >= 0 and window >= 1 and pace >= 1)
    rule = { bytes = bytes, algorithm = algorithm, id = id, period = period, variant = low % 2 ^ 19,
             capacity = capacity, window = window, pace = pace }
    rules[bytes] = rule
  end
  return rule
end

-- For each calendar that this call was told of, by its window and pace: the period that it is in now.
local periods = {}

local function calendar_of(rule)
  return sub(rule.bytes, -16)
end

-- Only the replicas know calendars. If none has told of this one, a period starts now.
local function period_of(rule)
  local period = periods[calendar_of(rule)] or { now, now + rule.window }
  return period[1], period[2]
end

local function distance(one, two)
  local penalty = one.variant == two.variant and 1 or one.variant % 2 == two.variant % 2 and 1.5 or 1e12
  return max(one.period, two.period) / min(one.period, two.period) * penalty
end

-- A tally is the usage under one rule.
--                   at                 count           part
--   fixed window    its start          permits
--   sliding window  the latest grant   all permits     those of the latest segment
--   token bucket    a time             tokens lacking  `window`ths of one more
--   calendar        its period's start permits         its period's end (`forgiven` is its latest grant)
-- A sliding window's other segments stay packed in `earlier`, oldest first, and are seldom read.
-- So do the `holdings` of replicas that have taken permits ahead, which come to `held`.
local function fresh(rule)
  return { rule = rule, at = now, count = 0, part = 0, forgiven = 0, heir = NOBODY, handed_at = 0, earlier = '',
           holdings = '', held = 0 }
end

local function set_usage(tally, at, count, part, forgiven, earlier)
  tally.at, tally.count, tally.part, tally.forgiven, tally.earlier = at, count, part, forgiven, earlier
end

local function used(tally)
  return tally.part > 0 and tally.rule.algorithm == BUCKET and tally.count + 1 or tally.count
end

-- Takes tokens and `window`ths of a token from what a bucket lacks.
local function refill(tally, tokens, part)
  tokens, part = tally.count - tokens, tally.part - part
  if part < 0 then
    tokens, part = tokens - 1, part + tally.rule.window
  end
  if tokens < 0 or tokens + part == 0 then
    tokens, part, tally.forgiven = 0, 0, 0
  end
  tally.count, tally.part = tokens, part
end

local function expire(tally)
  local rule = tally.rule
  if rule.algorithm == BUCKET then
    if now > tally.at then
      refill(tally, mul_div(now - tally.at, rule.pace, rule.window))
      tally.at = now
    end
  elseif now >= (rule.algorithm == CALENDAR and tally.part or tally.at + rule.window) then
    set_usage(tally, now, 0, 0, 0, '')
  else
    local earlier, position = tally.earlier, 1
    while position < #earlier do
      local at, count, after = take(SEGMENT, earlier, position)
      if now < at + rule.window then
        break
      end
      tally.count, position = tally.count - count, after
    end
    if position > 1 then
      tally.earlier = sub(earlier, position)
    end
  end
end

-- When the tally is back at its full allowance, if any of it is in use.
local function idle_at(tally)
  local rule = tally.rule
  if rule.algorithm ~= BUCKET then
    return rule.algorithm == CALENDAR and tally.part or tally.at + rule.window
  end
  local span, rest = mul_div(tally.count, rule.window, rule.pace)
  rest = rest + tally.part + rule.pace - 1
  return tally.at + span + (rest - rest % rule.pace) / rule.pace
end

-- All of a sliding window's segments, and where the first that is no earlier than `at` begins.
local function find_segment(tally, at)
  local segments = tally.earlier .. pack(SEGMENT, tally.at, tally.part)
  local low, high = 0, #segments / SEGMENT_BYTES
  while low < high do
    local middle = floor((low + high) / 2)
    if take('<d', segments, middle * SEGMENT_BYTES + 1) < at then
      low = middle + 1
    else
      high = middle
    end
  end
  return segments, low * SEGMENT_BYTES + 1
end

-- Puts `new` in place of the segments from `first` up to `after`.
local function splice(tally, segments, first, after, new)
  segments = sub(segments, 1, first - 1) .. new .. sub(segments, after)
  tally.earlier, tally.part = sub(segments, 1, -SEGMENT_BYTES - 1), 0
  if #segments > 0 then
    tally.at, tally.part = take(SEGMENT, segments, #segments - SEGMENT_BYTES + 1)
  end
end

-- Takes permits as of `at`, which is no later than now and less than a window ago.
local function spend(tally, permits, at)
  local rule = tally.rule
  if rule.algorithm == BUCKET then
    tally.forgiven = tally.forgiven > permits and tally.forgiven - permits or 0
  elseif rule.algorithm == CALENDAR then
    tally.forgiven = now
    if tally.count == 0 then
      tally.at, tally.part = period_of(rule)
    end
  elseif tally.count == 0 then
    tally.at, tally.part = at, rule.algorithm == SLIDING and permits or 0
  elseif rule.algorithm == SLIDING then
    local start = at - at % rule.pace
    if tally.at < start then
      tally.earlier, tally.at, tally.part = tally.earlier .. pack(SEGMENT, tally.at, tally.part), at, permits
    elseif at == now or tally.at <= at then
      tally.at, tally.part = max(tally.at, at), tally.part + permits
    else
      local segments, first = find_segment(tally, at)
      local next_at, count, after = take(SEGMENT, segments, first)
      if next_at >= start + rule.pace then
        next_at, count, after = at, 0, first
      end
      splice(tally, segments, first, after, pack(SEGMENT, next_at, count + permits))
    end
  end
  tally.count = tally.count + permits
end

local function bound_debt(tally)
  local most = mul_div(LONGEST_REFILL, tally.rule.pace, tally.rule.window)
  if tally.count >= most then
    tally.count, tally.part = most, 0
  end
end

local function charge(tally, permits, at)
  local rule = tally.rule
  permits = min(permits, EXACT - used(tally))
  if permits <= 0 then
    return
  elseif rule.algorithm == CALENDAR then
    if at >= (tally.count > 0 and tally.at or period_of(rule)) then
      spend(tally, permits, now)
    end
  elseif rule.algorithm == BUCKET then
    tally.at = now >= at + LATE and used(tally) == 0 and at or tally.at
    spend(tally, permits, now)
    expire(tally)
    bound_debt(tally)
  elseif now < at + rule.window then
    spend(tally, permits, min(at, now))
  end
end

local function refund(tally, permits, receipt)
  local rule, granted = tally.rule, receipt.at
  local is_carried = receipt.algorithm ~= rule.algorithm and now < granted + rule.window
  if rule.algorithm == BUCKET then
    local since = { rule = rule, at = granted, count = receipt.used, part = 0 }
    expire(since)
    if since.count >= permits then
      refill(tally, permits, 0)
    else
      refill(tally, since.count, since.part)
    end
  elseif rule.algorithm ~= SLIDING then
    if is_carried and rule.algorithm == FIXED or granted >= tally.at then
      tally.count = max(tally.count - permits, 0)
    end
  elseif tally.count > 0 then
    local segments, first = find_segment(tally, granted)
    local at = first < #segments and take('<d', segments, first)
    if not at or min(at - at % rule.pace, at - at % receipt.pace) > granted then
      if first > 1 then
        first = first - SEGMENT_BYTES
      elseif not is_carried then
        return
      end
    end
    local at, count, after = take(SEGMENT, segments, first)
    tally.count = tally.count - min(permits, count)
    splice(tally, segments, first, after, count > permits and pack(SEGMENT, at, count - permits) or '')
  end
end

local function settle(tally, permits, receipt)
  if receipt.settled < permits then
    refund(tally, permits - receipt.settled, receipt)
  else
    charge(tally, receipt.settled - permits, receipt.date)
  end
end

-- Adds the holdings up. Those that were not renewed count as spent, and `holder`'s is taken out.
local function review_holdings(tally, holder)
  local holdings, kept, is_found = tally.holdings, {}, false
  tally.held = 0
  for first = 1, #holdings, 24 do
    local whose, permits, expiry = take(HOLDING, holdings, first)
    if whose == holder then
      is_found = true
    elseif expiry <= now then
      charge(tally, permits, expiry)
    else
      kept[#kept + 1], tally.held = sub(holdings, first, first + 23), tally.held + permits
    end
  end
  tally.holdings = table.concat(kept)
  return is_found
end

-- Has all replicas give back what they hold, and take no more for a while. An empty holding in front says so.
local function call_in(tally)
  review_holdings(tally, NOBODY)
  tally.holdings = pack(HOLDING, NOBODY, 0, now + AHEAD_LIFETIME / 2) .. tally.holdings
end

-- Says how many permits `holder` now has, and whether the key is far from its limit.
local function take_ahead(tally, holder, wanted, renewal)
  local rule = tally.rule
  if not review_holdings(tally, holder) and renewal.held > 0 and renewal.expiry <= now then
    refund(tally, renewal.held, { at = renewal.expiry, used = renewal.held, pace = rule.pace, algorithm = rule.algorithm })
  end
  -- The last tenth is never set aside, and of the rest a share that leaves plenty for others.
  local spare = rule.capacity - floor(rule.capacity / 10) - used(tally) - tally.held
  spare = sub(tally.holdings, 1, 8) == NOBODY and 0 or spare
  local permits = max(renewal.kept, min(wanted, floor(spare / 4)))
  if permits > 0 then
    tally.holdings, tally.held = tally.holdings .. pack(HOLDING, holder, permits, now + AHEAD_LIFETIME), tally.held + permits
  end
  return permits, floor(spare / 4) >= max(renewal.kept, 2)
end

local function adapt(tally, new)
  local old, permits, at = tally.rule, used(tally), tally.at
  local most_owed = new.capacity + max(permits - old.capacity, 0)
  tally.rule = new
  if old.algorithm == BUCKET and new.algorithm == BUCKET then
    local part, rest = mul_div(tally.part, new.window, old.window)
    part = rest > 0 and part + 1 or part
    set_usage(tally, at, tally.count + tally.forgiven + floor(part / new.window), part % new.window, 0, '')
  elseif old.algorithm == CALENDAR and new.algorithm == CALENDAR and calendar_of(old) ~= calendar_of(new) then
    local start, finish = period_of(new)
    local is_another_period = old.window == new.window and math.abs(finish - tally.part) > floor(new.window / 5) * 4
    local is_past = tally.forgiven < start and tally.part < finish
    tally.at, tally.part = min(start, at), (is_another_period or is_past) and tally.part or finish
  elseif old.algorithm ~= new.algorithm then
    if old.algorithm == BUCKET then
      permits, at = tally.count + (tally.part > old.window / 2 and 1 or 0) + tally.forgiven, now
    elseif old.algorithm == SLIDING then
      at = #tally.earlier > 0 and take('<d', tally.earlier) or at
      at = at - min(at % old.pace, floor(old.window / 100))
    end
    set_usage(tally, now, 0, 0, 0, '')
    charge(tally, permits, (new.algorithm == BUCKET or new.algorithm == CALENDAR) and now or at)
  end
  if new.algorithm == BUCKET and used(tally) > new.capacity then
    tally.forgiven = max(used(tally) - most_owed, 0)
    tally.count = tally.count - tally.forgiven
    bound_debt(tally)
  end
  expire(tally)
end
