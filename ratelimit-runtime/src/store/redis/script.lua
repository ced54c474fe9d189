-- Runs a batch of jobs atomically and at most once, on the server's clock. `wire.rs` has the formats.
--
-- The arithmetic mirrors `algorithm/` and `remote/record.rs`, and a differential test holds them
-- together. Numbers are doubles, so all stay below 2^53, and none goes through `tostring`, which
-- keeps 14 digits.

local FIXED, SLIDING, BUCKET, CONCURRENCY = 0, 1, 2, 3
local READ, SPEND, RESET, CHARGE, SETTLE, HOLD, RELEASE, TAKE_AHEAD = 0, 1, 2, 3, 4, 5, 6, 7
local EXACT, LONGEST_REFILL, HOUR = 2 ^ 52, 3660 * 86400 * 1000000, 3600 * 1000000
local LATE, AHEAD_LIFETIME, MOST_RETIRED, NO_HEIR = 2000000, 2000000, 8, string.rep('\0', 8)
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

---------------------------------------------------------------------------------------------- Rules

-- One table for each rule, so that rules compare by identity.
local rules = {}

local function rule_of(bytes)
  local rule = rules[bytes]
  if not rule then
    local algorithm, id, capacity, window, pace = take(RULE, bytes)
    local low, high = take('<I4I4', id)
    local period = high * 2 ^ 13 + floor(low / 2 ^ 19)
    assert(algorithm <= CONCURRENCY and period >= 1 and capacity >= 1 and window >= 1 and pace >= 1)
    rule = { bytes = bytes, algorithm = algorithm, id = id, period = period, variant = low % 2 ^ 19,
             capacity = capacity, window = window, pace = pace }
    rules[bytes] = rule
  end
  return rule
end

local function distance(one, two)
  local penalty = one.variant == two.variant and 1 or one.variant % 2 == two.variant % 2 and 1.5 or 1e12
  return max(one.period, two.period) / min(one.period, two.period) * penalty
end

-------------------------------------------------------------------------------------------- Tallies

-- A tally is the usage under one rule.
--                   at                 count           part
--   fixed window    its start          permits
--   sliding window  the latest grant   all permits     those of the latest segment
--   token bucket    a time             tokens lacking  `window`ths of one more
-- A sliding window's other segments stay packed in `earlier`, oldest first, and are seldom read.
-- So do the `holdings` of replicas that have taken permits ahead, which come to `held`.
local function fresh(rule)
  return { rule = rule, at = now, count = 0, part = 0, forgiven = 0, heir = NO_HEIR, handed_at = 0, earlier = '',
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
  elseif now >= tally.at + rule.window then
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
    return tally.at + rule.window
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

local function charge(tally, permits, at)
  local rule = tally.rule
  if permits == 0 then
    return
  elseif rule.algorithm == BUCKET then
    tally.at = now >= at + LATE and used(tally) == 0 and at or tally.at
    spend(tally, permits, now)
    expire(tally)
    local most = mul_div(LONGEST_REFILL, rule.pace, rule.window)
    if tally.count >= most then
      tally.count, tally.part = most, 0
    end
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
  elseif rule.algorithm == FIXED then
    if is_carried or granted >= tally.at then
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

-- Says how many permits `holder` now has, and whether the key is far from its limit.
local function take_ahead(tally, holder, wanted, renewal)
  local rule = tally.rule
  if not review_holdings(tally, holder) and renewal.held > 0 and renewal.expiry <= now then
    refund(tally, renewal.held, { at = renewal.expiry, used = renewal.held, pace = rule.pace })
  end
  -- The last tenth is never set aside, and of the rest a share that leaves plenty for others.
  local spare = rule.capacity - floor(rule.capacity / 10) - used(tally) - tally.held
  local permits = max(renewal.kept, min(wanted, floor(spare / 4)))
  if permits > 0 then
    tally.holdings, tally.held = tally.holdings .. pack(HOLDING, holder, permits, now + AHEAD_LIFETIME), tally.held + permits
  end
  return permits, floor(spare / 4) >= max(renewal.kept, 2)
end

local function adapt(tally, new)
  local old, permits, at = tally.rule, used(tally), tally.at
  tally.rule = new
  if old.algorithm == BUCKET and new.algorithm == BUCKET then
    local part, rest = mul_div(tally.part, new.window, old.window)
    part = rest > 0 and part + 1 or part
    set_usage(tally, at, tally.count + tally.forgiven + floor(part / new.window), part % new.window, 0, '')
  elseif old.algorithm ~= new.algorithm then
    if old.algorithm == BUCKET then
      permits, at = tally.count + (tally.part > old.window / 2 and 1 or 0) + tally.forgiven, now
    elseif old.algorithm == SLIDING then
      at = #tally.earlier > 0 and take('<d', tally.earlier) or at
      at = at - min(at % old.pace, floor(old.window / 100))
    end
    set_usage(tally, now, 0, 0, 0, '')
    charge(tally, permits, new.algorithm == BUCKET and now or at)
  end
  if new.algorithm == BUCKET and used(tally) > new.capacity then
    tally.forgiven = used(tally) - new.capacity
    tally.count = tally.count - tally.forgiven
  end
  expire(tally)
end

-------------------------------------------------------------------------------------------- Records

-- A record is a list of tallies. The first `in_use` are those of the lineup that asked last.
local function find(record, id)
  for index = 1, #record do
    if record[index].rule.id == id then
      return record[index], index
    end
  end
end

local function is_remembered(tally)
  return now < tally.handed_at + max(tally.rule.period, HOUR)
end

local function is_worth_keeping(tally)
  return used(tally) + tally.held > 0 or is_remembered(tally)
end

local function hand_over(giver, taker)
  local old, new = giver.rule, taker.rule
  local is_true = (old.algorithm == BUCKET) == (new.algorithm == BUCKET) and (old.algorithm ~= BUCKET or old.period <= new.period)
  if not is_true and giver.heir == new.id and is_remembered(giver) then
    return
  end
  giver.heir, giver.handed_at = taker.rule.id, now
  if used(giver) > 0 then
    local copy = fresh(giver.rule)
    set_usage(copy, giver.at, giver.count, giver.part, giver.forgiven, giver.earlier)
    adapt(copy, taker.rule)
    if used(copy) > used(taker) then
      set_usage(taker, copy.at, copy.count, copy.part, copy.forgiven, copy.earlier)
    end
  end
end

local function realign(record, lineup)
  local former, going, coming = { unpack(record) }, { unpack(record, 1, record.in_use) }, {}
  for index = #record, 1, -1 do
    record[index] = nil
  end
  for index, rule in ipairs(lineup) do
    local tally, place = find(former, rule.id)
    local _, was_in_use = find(going, rule.id)
    tally = tally and table.remove(former, place) or fresh(rule)
    if tally.rule ~= rule then
      adapt(tally, rule)
    end
    if was_in_use then
      table.remove(going, was_in_use)
    else
      coming[#coming + 1] = tally
    end
    record[index] = tally
  end
  while #going > 0 and #coming > 0 do
    local least, old, new = math.huge, 1, 1
    for one = 1, #going do
      for two = 1, #coming do
        local gap = distance(going[one].rule, coming[two].rule)
        if gap < least then
          least, old, new = gap, one, two
        end
      end
    end
    hand_over(table.remove(going, old), table.remove(coming, new))
  end
  for _, tally in ipairs(former) do
    record[#record + 1] = #record < #lineup + MOST_RETIRED and is_worth_keeping(tally) and tally or nil
  end
  record.in_use, record.is_changed = #lineup, true
end

local function align(record, lineup)
  local is_aligned = record.in_use == #lineup
  for index = 1, #lineup do
    is_aligned = is_aligned and record[index].rule == lineup[index]
  end
  if is_aligned then
    return
  elseif #record > 0 then
    return realign(record, lineup)
  end
  for index = 1, #lineup do
    record[index] = fresh(lineup[index])
  end
  record.in_use = #lineup
end

local function settle_in(record, rule, permits, receipt)
  local function find_kept(id)
    local tally, index = find(record, id)
    return tally and (index <= record.in_use or is_worth_keeping(tally)) and tally, index
  end
  local own, index = find_kept(rule.id)
  if own then
    local is_more, heir = receipt.settled > permits, is_remembered(own) and find_kept(own.heir)
    local was_handed_over = own.handed_at >= receipt.at and own.handed_at < receipt.at + own.rule.period
    settle(own, permits, receipt)
    if heir and (is_more and index > record.in_use or not is_more and was_handed_over) then
      settle(heir, permits, receipt)
    end
  end
end

local function reset(record, tally)
  set_usage(tally, now, 0, 0, 0, '')
  for index = #record, record.in_use + 1, -1 do
    record[index] = nil
  end
end

-- With room for all that it will hold, since growing a table costs more than the arithmetic.
local function new_record(in_use, kept_until, value)
  return { nil, in_use = in_use, kept_until = kept_until, value = value, is_changed = false }
end

-- `nil` for a value that is no record, unless that raises an error.
local function decode(value)
  local in_use, kept_until, position = take('<Bd', value)
  local record, size, tallies = new_record(in_use, kept_until, value), #value, 0
  while position <= size do
    local bytes, at, count, part, forgiven, heir, handed_at, holdings, length, first = take(TALLY, value, position)
    position, tallies = first + length, tallies + 1
    if position > size + 1 or length % SEGMENT_BYTES > 0 then
      return nil
    end
    local tally = { rule = rules[bytes] or rule_of(bytes), at = at, count = count, part = part, forgiven = forgiven,
                    heir = heir, handed_at = handed_at, holdings = holdings, held = 0,
                    earlier = length > 0 and sub(value, first, position - 1) or '' }
    expire(tally)
    if holdings ~= '' then
      review_holdings(tally)
      record.is_changed = record.is_changed or tally.holdings ~= holdings
    end
    record[tallies] = tally
  end
  return in_use >= 1 and in_use <= tallies and record
end

-- The value, and when nothing in it matters any more.
local function encode(record)
  local in_use, last, value = record.in_use, record.kept_until, nil
  for index = 1, #record do
    local it = record[index]
    if index <= in_use or is_worth_keeping(it) then
      local rule, holdings, earlier = it.rule, it.holdings, it.earlier
      if value then
        value = value .. pack(TALLY, rule.bytes, it.at, it.count, it.part, it.forgiven, it.heir, it.handed_at,
                              #holdings, holdings, #earlier) .. earlier
      else
        value = pack(FIRST_TALLY, in_use, last, rule.bytes, it.at, it.count, it.part, it.forgiven, it.heir, it.handed_at,
                     #holdings, holdings, #earlier) .. earlier
      end
      local idle = it.count + it.part > 0 and idle_at(it) or 0
      if it.held > 0 then
        local drain = rule.algorithm == BUCKET and (used(it) + it.held) * rule.window / rule.pace or rule.window
        idle = now + AHEAD_LIFETIME + drain
      end
      last = idle > last and idle or last
    end
  end
  return value, last
end

-- Format v1 had a key for each limit, named by its rank, and kept a bucket's window in lowest terms.
local function import(record, rank, value, lineup)
  local algorithm, length, window, pace, position = take('<BHdd', value)
  assert(algorithm < CONCURRENCY and #value == position - 1 + length * 8)
  local same
  for index, rule in ipairs(lineup) do
    local fits = rule.period == window or algorithm == BUCKET and rule.period % window == 0
    if fits and not find(record, rule.id) and (not same or lineup.ranks[index] == rank) then
      same = rule
    end
  end
  local id = same and same.id or pack('<I4I4', window % 2 ^ 13 * 2 ^ 19 + 128 + 2 * rank, floor(window / 2 ^ 13))
  local tally = fresh(rule_of(pack(RULE, algorithm, id, 2 ^ 30, window, pace)))
  if algorithm == SLIDING then
    for first = position, #value, SEGMENT_BYTES do
      tally.count = tally.count + take('<d', value, first + 8)
    end
    splice(tally, '', 1, 1, sub(value, position))
  else
    tally.at, tally.count, position = take('<dd', value, position)
    tally.part = algorithm == BUCKET and take('<d', value, position) or 0
  end
  expire(tally)
  -- The record outlives the old key, or that would be counted again.
  record.kept_until = max(record.kept_until, idle_at(tally) + 10000)
  record[#record + 1], record.in_use = tally, #record + 1
end

----------------------------------------------------------------------------------------------- Keys

local KEYS, input = KEYS, ARGV[1]
local key_count, has_receipt, is_resent, lifetime, position = take('<HBBd', input)
local stored = call('MGET', unpack(KEYS, 1, key_count + has_receipt))
local earlier_outcomes = stored[key_count + 1]
-- By a key's index: its record or its number of leases, or `false` if it holds something else.
local found = {}

local function load(index, lineup, first_old, old_keys)
  local record = found[index]
  if record ~= nil then
    return record
  elseif stored[index] then
    local is_ours, decoded = pcall(decode, stored[index])
    record = is_ours and decoded or false
  else
    -- `MGET` takes a key of another type for a missing one.
    record = call('PTTL', KEYS[index]) == -2 and new_record(0, 0, false)
    if record and old_keys > 0 then
      for rank, value in ipairs(call('MGET', unpack(KEYS, first_old, first_old + old_keys - 1))) do
        if value then
          pcall(import, record, rank - 1, value, lineup)
        end
      end
    end
  end
  found[index] = record
  return record
end

local function count_leases(index)
  if found[index] == nil then
    local count = redis.pcall('ZCOUNT', KEYS[index], now + 1, '+inf')
    found[index] = type(count) == 'number' and count
  end
  return found[index]
end

-- The lease is added before any is removed, or a server that is out of memory would not object.
local function hold(key, lease)
  call('ZADD', key, now + lifetime, lease)
  if call('PTTL', key) < lifetime / 1000 then
    call('PEXPIRE', key, floor(lifetime / 1000) + 2)
  end
  call('ZREMRANGEBYSCORE', key, '-inf', now)
end

----------------------------------------------------------------------------------------------- Jobs

local lineups = {}

local function lineup_of(bytes)
  local lineup = lineups[bytes]
  if not lineup then
    lineup = { ranks = {} }
    for first = 1, #bytes, 34 do
      lineup[#lineup + 1] = rule_of(sub(bytes, first + 1, first + 33))
      lineup.ranks[#lineup] = string.byte(bytes, first)
    end
    lineups[bytes] = lineup
  end
  return lineup
end

local outcomes, written, is_written = { pack('<d', now) }, 1, is_resent == 1
-- Of the job in hand, by entry.
local records, tallies, limits, costs, counts, lease_keys, leases = {}, {}, {}, {}, {}, {}, {}

while position <= #input do
  local action, entries, date, receipt, renewal
  action, entries, position = take('<BB', input, position)
  if action == CHARGE then
    date, position = take('<d', input, position)
  elseif action == SETTLE then
    receipt = {}
    receipt.at, receipt.used, receipt.pace, receipt.algorithm, receipt.settled, receipt.date, position =
      take('<dddddd', input, position)
  elseif action == TAKE_AHEAD then
    renewal = {}
    renewal.held, renewal.expiry, renewal.kept, position = take('<ddd', input, position)
  end
  action = earlier_outcomes and READ or action

  local is_sound, fits = true, true
  for entry = 1, entries do
    local key, lease_key, first_old, old_keys, index, permits, lease, bytes
    key, lease_key, first_old, old_keys, index, permits, lease, bytes, position = take('<HHHBBdc16Hc0', input, position)
    local lineup = lineups[bytes] or lineup_of(bytes)
    local record, count = key > 0 and load(key, lineup, first_old, old_keys), lease_key > 0 and count_leases(lease_key)
    is_sound = is_sound and (key == 0 or record) and (lease_key == 0 or count)
    local keeps_lineup = earlier_outcomes or action == SETTLE or action == TAKE_AHEAD and permits == 0
    if record and (not keeps_lineup or #record == 0) then
      align(record, lineup)
    end
    if record then
      local tally = keeps_lineup and find(record, lineup[index].id) or not keeps_lineup and record[index]
      tallies[entry], count = tally, tally and used(tally) + tally.held
    end
    fits = fits and count and count + permits <= lineup[index].capacity
    records[entry], limits[entry], costs[entry], counts[entry] = record, lineup[index], permits, count or 0
    lease_keys[entry], leases[entry] = lease_key, lease
  end

  local is_spent = is_sound and fits and action == SPEND
  local status = written + 1
  written = status + entries
  outcomes[status] = is_spent and '\1' or is_sound and '\0' or '\2'
  for entry = 1, entries do
    local record, lease_key, permits = records[entry], lease_keys[entry], costs[entry]
    if is_spent or is_sound and action > SPEND then
      is_written = true
      if record then
        record.is_changed = true
        if is_spent then
          spend(tallies[entry], permits, now)
        elseif action == CHARGE then
          charge(tallies[entry], permits, date)
        elseif action == SETTLE then
          settle_in(record, limits[entry], permits, receipt)
        elseif action == RESET then
          reset(record, tallies[entry])
        elseif action == TAKE_AHEAD then
          local held, is_far = 0, false
          if tallies[entry] then
            held, is_far = take_ahead(tallies[entry], sub(leases[entry], 1, 8), permits, renewal)
          end
          counts[entry], outcomes[status] = held, is_far and '\1' or '\0'
        end
      end
      if lease_key > 0 then
        if action == RELEASE then
          call('ZREM', KEYS[lease_key], leases[entry])
        elseif is_spent or action == HOLD then
          hold(KEYS[lease_key], leases[entry])
        end
        found[lease_key] = nil
      end
    end
    outcomes[status + entry] = pack('<d', is_spent and counts[entry] + permits or counts[entry])
  end
end

local reply = { earlier_outcomes or table.concat(outcomes), outcomes[1], 0 }
for index = 1, key_count do
  local record = found[index]
  if type(record) ~= 'table' then
    reply[index + 3] = record ~= false and count_leases(index)
  elseif record.is_changed then
    local value, last = encode(record)
    -- One command sets both the value and its expiry, so no failure leaves a key that lives for ever.
    if last > now then
      local ttl = (last - now) / 1000 + 2
      ttl = ttl - ttl % 1
      -- The server is slow to format a number itself. '%d' is safe only within 32 bits.
      call('SET', KEYS[index], value, 'PX', ttl < 2 ^ 31 and format('%d', ttl) or ttl)
    elseif record.value then
      call('DEL', KEYS[index])
    end
    reply[index + 3] = value
  else
    reply[index + 3] = record.value or ''
  end
end

if is_written and has_receipt == 1 and not earlier_outcomes then
  call('SET', KEYS[key_count + 1], reply[1], 'PX', '3600000')
  reply[3] = 1
end
return reply
