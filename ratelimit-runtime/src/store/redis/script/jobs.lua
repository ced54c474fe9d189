-- The last part: runs a batch of jobs atomically and at most once. `wire.rs` has the formats.

local KEYS, input = KEYS, ARGV[1]
local key_count, has_receipt, has_mark, is_resent, lifetime, position = take('<HBBBd', input)
local stored = call('MGET', unpack(KEYS, 1, key_count + has_receipt + has_mark))
local earlier_outcomes = has_receipt == 1 and stored[key_count + 1]
-- By a key's index: its record or its number of leases, or `false` if it holds something else.
local found = {}

local function read_first_format(record, lineup, first_old, old_keys)
  for rank, value in ipairs(call('MGET', unpack(KEYS, first_old, first_old + old_keys - 1))) do
    if value then
      pcall(import, record, rank - 1, value, lineup)
    end
  end
  return record
end

local function load(index, lineup, first_old, old_keys)
  local record = found[index]
  if record ~= nil then
    return record
  elseif stored[index] then
    local is_ours, decoded = pcall(decode, stored[index])
    record = is_ours and decoded or false
    if record and old_keys > 0 and record.kept_until == UNIMPORTED then
      merge(record, read_first_format(new_record(0, 0, false), lineup, first_old, old_keys), lineup)
    end
  else
    -- `MGET` takes a key of another type for a missing one.
    record = call('PTTL', KEYS[index]) == -2 and new_record(0, has_receipt == 1 and 0 or UNIMPORTED, false)
    if record and old_keys > 0 then
      read_first_format(record, lineup, first_old, old_keys)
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

local lineups = {}

local function lineup_of(bytes)
  local lineup = lineups[bytes]
  if not lineup then
    lineup = { ranks = {} }
    local first = 1
    while first < #bytes do
      local rule = rule_of(sub(bytes, first + 1, first + 33))
      lineup[#lineup + 1] = rule
      lineup.ranks[#lineup], first = string.byte(bytes, first), first + 34
      if rule.algorithm == CALENDAR then
        local starts = { take('<dddd', bytes, first) }
        for index = 1, 3 do
          if starts[index] <= now and now < starts[index + 1] then
            periods[calendar_of(rule)] = { starts[index], starts[index + 1] }
          end
        end
        first = first + 32
      end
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
      local excess = action == SPEND and count + permits - tally.rule.capacity or 0
      if excess > 0 and excess <= tally.held then
        call_in(tally)
        record.is_changed = true
      end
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

local reply = { earlier_outcomes or table.concat(outcomes), outcomes[1], 0, has_mark == 1 and (stored[#stored] or '') }
for index = 1, key_count do
  local record = found[index]
  if type(record) ~= 'table' then
    reply[index + 4] = record ~= false and count_leases(index)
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
    reply[index + 4] = value
  else
    reply[index + 4] = record.value or ''
  end
end

if is_written and has_receipt == 1 and not earlier_outcomes then
  call('SET', KEYS[key_count + 1], reply[1], 'PX', '3600000')
  reply[3] = 1
end
return reply
