#include "addon/check_step.h"

#include <algorithm>
#include <span>

#include "addon/require.h"

namespace octavo {
namespace {

void lower(int& bound, int value) { bound = std::min(bound, value); }

void checkRange(int64_t value, const char* name, int64_t first, int64_t last) {
  require(value >= first && value <= last, "step: ", name, " is ", value, ", outside ", first, " to ", last);
}

template <typename T = int32_t>
std::span<const T> listAt(const Step& step, int offset, int count, const char* name) {
  if (count == 0) return {};
  const int64_t end = offset + int64_t{count} * static_cast<int>(sizeof(T) / sizeof(int32_t));
  require(count > 0 && offset >= kHeaderWords && end <= step.words, "step: the list of ", name, " (", count,
          " at word ", offset, ") is not within its ", step.words, " words");
  return {step.at<T>(offset), static_cast<size_t>(count)};
}

// Block lists make up most of a step, so the loop has no branch, and vectorises.
void checkIds(std::span<const int32_t> ids, const char* name, int count) {
  uint32_t largest = 0;
  for (const int32_t id : ids) largest = std::max(largest, static_cast<uint32_t>(id));
  checkRange(static_cast<int32_t>(largest), name, 0, count - 1);
}

}  // namespace

StepBounds::StepBounds(const StepLimits& limits, bool captured)
    : limits_(limits), captured_(captured), slots_(limits.sequences) {}

void StepBounds::coverRows(Extent extent, const Tensor& tensor) {
  lower(extent == Extent::tokens ? limits_.tokens : limits_.outputs, tensor.rows);
}

void StepBounds::coverHistory(const Tensor& history) {
  lower(slots_, history.rows);
  lower(historyLength_, history.columns);
  lower(positions_, history.columns);
}

void StepBounds::coverStates(const Tensor& states) { lower(stateSlots_, states.rows); }

void StepBounds::cover(const Op& op) {
  needsStep_ |= !std::holds_alternative<PackOp>(op) && !std::holds_alternative<QuantizeVectorsOp>(op) &&
                !std::holds_alternative<DequantizeVectorsOp>(op);
  if (const auto* embed = std::get_if<EmbedOp>(&op)) {
    coverRows(Extent::tokens, embed->output);
    coverHistory(embed->history);
    lower(positions_, embed->history.columns - embed->ahead);
    if (embed->positions) lower(positions_, embed->positions.rows - embed->ahead);
  } else if (const auto* linear = std::get_if<LinearOp>(&op)) {
    coverRows(linear->extent, linear->output);
  } else if (const auto* experts = std::get_if<ExpertsOp>(&op)) {
    coverRows(Extent::tokens, experts->output);
  } else if (const auto* attention = std::get_if<AttentionOp>(&op)) {
    coverRows(Extent::tokens, attention->output);
    lower(blocksByBlockSize_.try_emplace(attention->blockSize, INT_MAX).first->second, attention->cache.rows);
  } else if (const auto* delta = std::get_if<DeltaOp>(&op)) {
    coverRows(Extent::tokens, delta->output);
    coverStates(delta->states);
  } else if (const auto* latent = std::get_if<LatentAttentionOp>(&op)) {
    coverRows(Extent::tokens, latent->output);
    lower(blocksByBlockSize_.try_emplace(latent->blockSize, INT_MAX).first->second, latent->cache.rows);
  } else if (const auto* select = std::get_if<SelectOutputsOp>(&op)) {
    coverRows(Extent::tokens, select->input);
    coverRows(Extent::outputs, select->output);
  } else if (const auto* reduce = std::get_if<AllReduceOp>(&op)) {
    coverRows(Extent::tokens, reduce->tensor);
  } else if (const auto* send = std::get_if<SendOp>(&op)) {
    coverRows(Extent::tokens, send->tensor);
  } else if (const auto* receive = std::get_if<ReceiveOp>(&op)) {
    coverRows(Extent::tokens, receive->tensor);
  } else if (const auto* record = std::get_if<RecordTokensOp>(&op)) {
    coverHistory(record->history);
  } else if (const auto* add = std::get_if<AddBiasOp>(&op)) {
    coverRows(Extent::tokens, add->tensor);
  } else if (const auto* gather = std::get_if<AllGatherOp>(&op)) {
    coverRows(Extent::outputs, gather->output);
  } else if (const auto* sample = std::get_if<SampleOp>(&op)) {
    coverRows(Extent::outputs, sample->logits);
    coverHistory(sample->history);
    lower(vocabulary_, sample->vocabulary);
  } else if (const auto* lookUp = std::get_if<LookUpDraftsOp>(&op)) {
    coverHistory(lookUp->history);
    lower(positions_, lookUp->history.columns - 1);
  } else if (const auto* copy = std::get_if<CopyRowsOp>(&op)) {
    lower(copy->route == CopyRowsOp::recall ? slots_ : limits_.tokens, copy->input.rows);
    lower(copy->route == CopyRowsOp::keep ? slots_ : limits_.tokens, copy->output.rows);
  } else if (const auto* spread = std::get_if<SpreadLogitsOp>(&op)) {
    coverRows(Extent::outputs, spread->input);
    coverRows(Extent::outputs, spread->output);
  }
}

void StepBounds::checkDrafts(const Sequence& sequence) const {
  checkRange(sequence.draftCount, "a draft count", 0, std::min(kMaxDrafts, sequence.rowCount - 1));
  checkRange(sequence.pendingDrafts, "the pending drafts", 0, std::min(kMaxDrafts, sequence.position));
  require(sequence.pendingDrafts == 0 || sequence.rowCount <= kMaxDrafts + 1,
          "step: a long sequence needs its exact position");
}

void StepBounds::checkStates(const Step& step, const Sequence& sequence) const {
  const bool needed = stateSlots_ != INT_MAX;
  if (needed || sequence.earlierStates != 0) {
    checkIds(listAt(step, sequence.earlierStates, sequence.pendingDrafts, "earlier states"), "a state slot",
             stateSlots_);
  }
  if (!needed) return;
  checkRange(sequence.state, "a state slot", kNoState, stateSlots_ - 1);
  checkRange(sequence.savedStateCount, "a count of saved states", 1, std::min(kMaxSavedStates, sequence.rowCount));
  checkIds(listAt(step, sequence.savedStates, sequence.savedStateCount, "saved states"), "a state slot", stateSlots_);
}

void StepBounds::checkSequence(const Step& step, int index) const {
  const Sequence& sequence = step.sequence(index);
  checkRange(sequence.slot, "a slot", 0, slots_ - 1);
  checkRange(sequence.firstRow, "a first row", 0, step.tokens - 1);
  checkRange(sequence.rowCount, "a row count", 1, step.tokens - sequence.firstRow);
  require(!captured_ || sequence.rowCount <= kMaxDrafts + 1,
          "step: a sequence has too many rows for a captured program");
  for (const int32_t owner : std::span(step.at(step.rowSequences) + sequence.firstRow, sequence.rowCount)) {
    require(owner == index, "step: a row of sequence ", index, " is listed under sequence ", owner);
  }
  checkRange(sequence.position, "a position", 0, positions_ - sequence.rowCount);
  checkDrafts(sequence);
  checkStates(step, sequence);
  for (const auto& [blockSize, blocks] : blocksByBlockSize_) {
    const int count = ceilDivide(sequence.position + sequence.rowCount, blockSize);
    checkIds(listAt(step, sequence.blocks, count, "blocks"), "a block id", blocks);
  }
  checkIds(listAt(step, sequence.newTokens, sequence.newTokenCount, "new tokens"), "a token id", vocabulary_);
  if (sequence.newTokenCount > 0) {
    checkRange(sequence.newTokenPosition, "the new tokens' position", 0, historyLength_ - sequence.newTokenCount);
  }
  checkRange(sequence.promptLength, "a prompt length", 0, INT_MAX);
  checkRange(sequence.topK, "top-k", 0, INT_MAX);
  checkIds(listAt(step, sequence.allowed, sequence.allowedCount, "allowed tokens"), "an allowed token", vocabulary_);
  if (sequence.mask != 0 && samples()) {
    checkRange(sequence.mask, "the offset of mask words", step.words,
               step.words + step.lateWords - ceilDivide(vocabulary_, 32));
  }
  for (const TokenValue& bias : listAt<TokenValue>(step, sequence.biases, sequence.biasCount, "biases")) {
    checkRange(bias.token, "a biased token", 0, vocabulary_ - 1);
  }
}

void StepBounds::checkOutput(const Step& step, const Output& output) const {
  checkRange(output.row, "an output's row", 0, step.tokens - 1);
  checkRange(output.draws, "an output's draw flag", 0, 1);
  checkRange(output.topCount, "an output's top count", -1, std::min(kMaxTopLogprobs, vocabulary_));
  if (!samples()) return;
  const int next = step.sequenceOfRow(output.row).positionOf(output.row) + 1;
  checkRange(next, "the position after an output", 1, historyLength_ - 1);
}

void StepBounds::check(const Step& step) const {
  checkRange(step.words, "the length", kHeaderWords, limits_.words);
  checkRange(step.lateWords, "the count of late words", 0, limits_.words - step.words);
  checkRange(step.tokens, "the token count", 1, limits_.tokens);
  checkRange(step.sequences, "the sequence count", 1, limits_.sequences);
  checkRange(step.outputs, "the output count", 0, limits_.outputs);
  listAt(step, step.rowSequences, step.tokens, "rows");
  int64_t rows = 0;
  int index = 0;
  for (const Sequence& sequence : listAt<Sequence>(step, kHeaderWords, step.sequences, "sequences")) {
    checkSequence(step, index++);
    rows += sequence.rowCount;
  }
  require(rows == step.tokens, "step: its sequences have ", rows, " of its ", step.tokens, " rows");
  for (const Output& output : listAt<Output>(step, step.outputRecords, step.outputs, "outputs")) {
    checkOutput(step, output);
  }
}

}  // namespace octavo
