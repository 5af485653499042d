// sample: bias, mask, penalties, temperature, top-k, top-p and min-p, then the best score under Gumbel noise.
//
// Layout  A row is cut into slices, each for a block, and those into runs, each for a warp. `partials` has a
//         Slice for each.
// Work    sample_scores leaves each run's peak. sample_weigh then knows the best score, and without top-k it
//         leaves each run's weight and its winner under noise. sample_draw has a block for a row, and reads
//         only runs whose peak can matter. Top-k bisects the ranks: first of the peaks, for a bound, and then
//         of the scores above that. Top-p needs no edge: if too much weight lies above the winner, the same
//         noise draws again among those above. Sums are integers, so their order does not matter.
// Bound   Latency. The whole GPU reads a row once, or twice without top-k. Only a filter that keeps thousands
//         of tokens makes one SM read it.

#include "ranking.cuh"
#include "sampling.cuh"

namespace sample {

constexpr int THREADS = 256, DRAW_THREADS = 1024;
constexpr int RUNS = THREADS / 32, RUN = TOP_K_SLICE / RUNS, LANE_COLUMNS = RUN / 32;
constexpr int SHORTLIST = 4096;
// The weight of the best score.
constexpr float UNIT = 0x1p40f;

struct Run {
  Key peak, weight, winner;
};

struct Slice {
  Run runs[RUNS];
  // Of the logits as they came in: the largest, and the weight of all when the first of those has UNIT.
  Key likeliest[MAX_LOGPROBS], weight;
};
static_assert(sizeof(Slice) == 4 * SAMPLE_SLICE_WORDS);

struct Entry {
  float score;
  uint32_t token;
};

struct Row {
  const SampleParams& p;
  const int index;
  const SampleRecord record;

  MF_DEVICE Row(const SampleParams& p, int index) : p(p), index(index), record(p.records[index]) {}

  MF_DEVICE bool isAdjusted() const { return record.slot >= 0 || record.biasRow >= 0 || p.maskWords > 0; }
  MF_DEVICE bool hasTopK() const { return record.topK > 0 && record.topK < p.width; }
  MF_DEVICE const float* logits() const { return p.logits + size_t(index) * p.width; }
  MF_DEVICE float* adjusted() const { return p.scores + size_t(index) * p.width; }
  MF_DEVICE uint32_t* out() const { return p.out + index * SAMPLED_WIDTH; }
  MF_DEVICE Slice* slices() const { return static_cast<Slice*>(p.partials) + size_t(index) * p.slices; }
  MF_DEVICE int runCount() const { return p.slices * RUNS; }
  MF_DEVICE Run& run(int at) const { return slices()[at / RUNS].runs[at % RUNS]; }

  // A lane's tokens of a run. Those past the row's end repeat its last, so that loads need no branch.
  MF_DEVICE int tokenAt(int run, int i) const { return run * RUN + 32 * i + laneId(); }
  template <typename T>
  MF_DEVICE void load(const T* from, int run, T (&values)[LANE_COLUMNS]) const {
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++) values[i] = from[min(tokenAt(run, i), int(p.width) - 1)];
  }

  template <typename Visit>
  MF_DEVICE void eachOf(int run, Visit visit) const {
    float scores[LANE_COLUMNS];
    load<float>(isAdjusted() ? adjusted() : logits(), run, scores);
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++) {
      if (tokenAt(run, i) < p.width) visit(Entry{scores[i], uint32_t(tokenAt(run, i))});
    }
  }

  // Combines one member of every run, in all the threads of a block.
  template <int BLOCK, typename Combine>
  MF_DEVICE Key overRuns(Key Run::* member, int turn) const {
    Key own = 0;
#pragma unroll 4
    for (int at = threadIdx.x; at < runCount(); at += BLOCK) own = Combine::of(own, run(at).*member);
    return reduceBlock<BLOCK, Combine>(own, turn);
  }
};

// How the scores of a row compare with its best.
struct Odds {
  const SampleRecord& record;
  const float best;

  MF_DEVICE bool isGreedy() const { return record.temperature == 0.0f || !isfinite(best); }
  MF_DEVICE float logWeightOf(float score) const { return __fdividef(score - best, record.temperature); }
  MF_DEVICE Key weightOf(Entry entry) const { return Key(__expf(logWeightOf(entry.score)) * UNIT); }

  // 0 for an entry that min-p drops.
  MF_DEVICE Key luckOf(Entry entry) const {
    const float logWeight = logWeightOf(entry.score);
    return __expf(logWeight) < record.minP ? 0 : keyOf(logWeight + noise(entry.token, record), entry.token);
  }
};

MF_DEVICE void adjust(const Row& row, int run, float (&scores)[LANE_COLUMNS]) {
  const auto& [p, index, record] = row;
  if (record.biasRow >= 0) {
    float biases[LANE_COLUMNS];
    row.load(p.biases + size_t(record.biasRow) * p.width, run, biases);
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++) scores[i] += biases[i];
  }
  if (p.maskWords > 0) {
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++) {
      const uint32_t word = p.masks[index * p.maskWords + min(run * LANE_COLUMNS + i, int(p.maskWords) - 1)];
      if (!(word >> laneId() & 1)) scores[i] = -INFINITY;
    }
  }
  if (record.slot < 0) return;
  int counts[LANE_COLUMNS];
  row.load(p.counts + size_t(record.slot) * p.width, run, counts);
#pragma unroll
  for (int& count : counts) count = countOf(count, record);
  for (int draft = 0; draft < record.drafts; draft++) {
    const int token = p.tokens[record.firstDraft + draft];
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++) counts[i] += 2 * (row.tokenAt(run, i) == token);
  }
#pragma unroll
  for (int i = 0; i < LANE_COLUMNS; i++) scores[i] = penalised(scores[i], counts[i], record);
}

// exp(value - largest), which is 0 for minus infinity even if that is the largest.
MF_DEVICE float shareOf(float value, float largest) {
  return value > -INFINITY ? expf(value - largest) : 0.0f;
}

// The slice's likeliest tokens and its weight.
MF_DEVICE void listSlice(const Row& row) {
  const float* logits = row.logits();
  const int begin = blockIdx.x * TOP_K_SLICE, end = min(begin + TOP_K_SLICE, int(row.p.width));
  const int k = row.record.likeliest;
  const Key key = findLargest<THREADS>(begin, end, k, [&](int i) { return keyOf(logits[i], i); });
  const float largest = valueOf(rankIn(reduceBlock<THREADS, Largest>(key, k)));
  Key weight = 0;
  for (int i = begin + threadIdx.x; i < end; i += THREADS) weight += Key(shareOf(logits[i], largest) * UNIT);
  weight = reduceBlock<THREADS, Sum>(weight, 0);
  Slice& slice = row.slices()[blockIdx.x];
  if (threadIdx.x < k) slice.likeliest[threadIdx.x] = key;
  if (threadIdx.x == 0) slice.weight = weight;
}

MF_DEVICE void mergeLists(const Row& row) {
  const Slice* slices = row.slices();
  const int k = row.record.likeliest, count = row.p.slices;
  const Key key =
      findLargest<THREADS>(0, count * k, k, [&](int i) { return slices[i / k].likeliest[i % k]; });
  const float largest = valueOf(rankIn(reduceBlock<THREADS, Largest>(key, k)));
  Key weight = 0;
  for (int i = threadIdx.x; i < count; i += THREADS)
    weight += Key(float(slices[i].weight) * shareOf(valueOf(rankIn(slices[i].likeliest[0])), largest));
  weight = reduceBlock<THREADS, Sum>(weight, 0);
  if (threadIdx.x == 0) row.out()[SAMPLED_LOG_SUM] = __float_as_uint(logf(float(weight) / UNIT));
  if (threadIdx.x >= k) return;
  uint32_t* pair = row.out() + SAMPLED_LIKELIEST + 2 * threadIdx.x;
  pair[0] = columnOf(key), pair[1] = __float_as_uint(row.logits()[columnOf(key)]);
}

// The grid is [slices, rows].
__global__ void __launch_bounds__(THREADS) score(const __grid_constant__ SampleParams p) {
  startNext();
  const Row row(p, blockIdx.y);
  const int run = blockIdx.x * RUNS + warpId();
  awaitInputs();
  float scores[LANE_COLUMNS];
  row.load(row.logits(), run, scores);
  if (row.isAdjusted()) adjust(row, run, scores);
  Key peak = 0;
#pragma unroll
  for (int i = 0; i < LANE_COLUMNS; i++) {
    const int token = row.tokenAt(run, i);
    if (token >= p.width) continue;
    peak = max(peak, keyOf(scores[i], token));
    if (row.isAdjusted()) row.adjusted()[token] = scores[i];
  }
  peak = Largest::overWarp(peak);
  if (laneId() == 0) row.run(run).peak = peak;
  if (row.record.likeliest > 0) listSlice(row);
}

// The grid is [slices + 1, rows]. A row's last block merges the lists of its likeliest tokens.
__global__ void __launch_bounds__(THREADS) weigh(const __grid_constant__ SampleParams p) {
  startNext();
  const Row row(p, blockIdx.y);
  const bool merges = blockIdx.x == p.slices;
  if (merges ? row.record.likeliest == 0 : row.record.temperature == 0.0f || row.hasTopK())
    return leaveIdle();
  awaitInputs();
  if (merges) return mergeLists(row);
  const Odds odds{row.record, valueOf(rankIn(row.overRuns<THREADS, Largest>(&Run::peak, 0)))};
  if (odds.isGreedy()) return;
  const int run = blockIdx.x * RUNS + warpId();
  Key weight = 0, winner = 0;
  row.eachOf(run,
             [&](Entry entry) { weight += odds.weightOf(entry), winner = max(winner, odds.luckOf(entry)); });
  weight = Sum::overWarp(weight), winner = Largest::overWarp(winner);
  if (laneId() == 0) row.run(run).weight = weight, row.run(run).winner = winner;
}

// The scores that are still in the running: a shortlist, or else the whole row.
struct Field {
  const Row& row;
  const Odds& odds;
  const Entry* shortlist = nullptr;
  int listed = 0, turn = 1;

  // Visits those from rank `least` up, but none that is masked. Likely tokens have nearby ids, so nearby runs
  // go to different warps.
  template <typename Visit>
  MF_DEVICE void each(uint32_t least, Visit visit) const {
    least = max(least, rankOf(-INFINITY) + 1);
    const auto check = [&](Entry entry) {
      if (rankOf(entry.score) >= least) visit(entry);
    };
    if (shortlist) {
      for (int i = threadIdx.x; i < listed; i += DRAW_THREADS) check(shortlist[i]);
      return;
    }
    for (int first = warpId(); first < row.runCount(); first += DRAW_THREADS) {
      const int own = first + 32 * laneId();
      uint32_t lanes = __ballot_sync(ALL_LANES, own < row.runCount() && rankIn(row.run(own).peak) >= least);
      for (; lanes; lanes &= lanes - 1) row.eachOf(first + 32 * (__ffs(lanes) - 1), check);
    }
  }

  template <typename Combine, typename Measure>
  MF_DEVICE Key combined(uint32_t least, Measure measure) {
    Key own = 0;
    each(least, [&](Entry entry) { own = Combine::of(own, measure(entry)); });
    return reduceBlock<DRAW_THREADS, Combine>(own, turn++);
  }

  MF_DEVICE Key weightFrom(uint32_t least) {
    return combined<Sum>(least, [&](Entry entry) { return odds.weightOf(entry); });
  }

  MF_DEVICE Key winnerFrom(uint32_t least) {
    return combined<Largest>(least, [&](Entry entry) { return odds.luckOf(entry); });
  }

  MF_DEVICE int countFrom(uint32_t least) {
    if (!shortlist) return combined<Sum>(least, [](Entry) { return Key(1); });
    int count = 0;
    for (int i = threadIdx.x; i - int(threadIdx.x) < listed; i += DRAW_THREADS)
      count += __syncthreads_count(i < listed && rankOf(shortlist[i].score) >= least);
    return count;
  }
};

// A rank that just the best k and their ties reach, or 0 if there are fewer.
template <typename CountFrom>
MF_DEVICE uint32_t edgeOf(int k, CountFrom countFrom) {
  uint32_t rank = 0;
#pragma unroll 1
  for (uint32_t bit = 1u << 31; bit > 0; bit >>= 1) {
    const int count = countFrom(rank | bit);
    if (count >= k) rank |= bit;
    if (count == k) break;
  }
  return rank;
}

// The least rank that top-k keeps. It narrows the field to a shortlist if that has room.
MF_DEVICE uint32_t applyTopK(Field& field) {
  __shared__ Entry shortlist[SHORTLIST];
  __shared__ int listed;
  const Row& row = field.row;
  const int k = row.record.topK;
  if (threadIdx.x == 0) listed = 0;
  uint32_t peak = threadIdx.x < row.runCount() ? rankIn(row.run(threadIdx.x).peak) : 0;
  // The runs' peaks bound a large k loosely or not at all, so each thread then finds one of its own.
  if (2 * k > row.runCount()) {
    peak = 0;
    field.each(0, [&](Entry entry) { peak = max(peak, rankOf(entry.score)); });
  }
  const uint32_t bound = edgeOf(k, [&](uint32_t least) { return __syncthreads_count(peak >= least); });
  field.each(bound, [&](Entry entry) {
    const int at = atomicAdd(&listed, 1);
    if (at < SHORTLIST) shortlist[at] = entry;
  });
  __syncthreads();
  if (listed <= SHORTLIST) field.shortlist = shortlist, field.listed = listed;
  // Below the bound a shortlist counts too few, but still k or more.
  return edgeOf(k, [&](uint32_t least) { return field.countFrom(least); });
}

MF_DEVICE uint32_t drawFrom(const Row& row, const Odds& odds) {
  Field field{row, odds};
  const bool hasTopK = row.hasTopK();
  uint32_t least = hasTopK ? applyTopK(field) : 0;
  Key winner =
      hasTopK ? field.winnerFrom(least) : row.overRuns<DRAW_THREADS, Largest>(&Run::winner, field.turn++);
  if (row.record.topP >= 1.0f) return columnOf(winner);
  const Key total =
      hasTopK ? field.weightFrom(least) : row.overRuns<DRAW_THREADS, Sum>(&Run::weight, field.turn++);
  const Key share = max(Key(double(row.record.topP) * total), 1ull);
  const float* scores = row.isAdjusted() ? row.adjusted() : row.logits();
  for (;; winner = field.winnerFrom(least)) {
    least = rankOf(scores[columnOf(winner)]) + 1;
    if (field.weightFrom(least) < share) return columnOf(winner);
  }
}

// The grid is [rows].
__global__ void __launch_bounds__(DRAW_THREADS) draw(const __grid_constant__ SampleParams p) {
  startNext();
  const Row row(p, blockIdx.x);
  awaitInputs();
  const Key peak = row.overRuns<DRAW_THREADS, Largest>(&Run::peak, 0);
  const Odds odds{row.record, valueOf(rankIn(peak))};
  const uint32_t token = odds.isGreedy() ? columnOf(peak) : drawFrom(row, odds);
  if (threadIdx.x > 0) return;
  row.out()[SAMPLED_TOKEN] = token;
  row.out()[SAMPLED_LOGIT] = __float_as_uint(row.logits()[token]);
}

MF_KERNEL("sample_scores", score);
MF_KERNEL("sample_weigh", weigh);
MF_KERNEL("sample_draw", draw);

}  // namespace sample
