-- The second part: all of one key's counters, and their bytes. It mirrors `remote/record.rs`.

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
  local is_true = old.algorithm <= SLIDING and new.algorithm <= SLIDING or old.algorithm == new.algorithm and old.period <= new.period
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
    elseif rule.capacity > 0 then
      coming[#coming + 1] = tally
    end
    record[index] = tally
  end
  for index = #going, 1, -1 do
    if going[index].rule.capacity == 0 then
      table.remove(going, index)
    end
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
      local idle = used(it) > 0 and idle_at(it) or 0
      if it.held > 0 then
        local drain = rule.algorithm == BUCKET and (used(it) + it.held) * rule.window / rule.pace or rule.window
        idle = max(idle, now + AHEAD_LIFETIME + drain)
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

-- In place of `kept_until`, in a record that was begun while its slot moved, when a call can have only one key.
local UNIMPORTED = 1

local function merge(record, imported, lineup)
  align(record, lineup)
  align(imported, lineup)
  for index = 1, #lineup do
    local tally = imported[index]
    charge(record[index], used(tally), tally.at)
  end
  record.kept_until, record.is_changed = imported.kept_until, true
end
