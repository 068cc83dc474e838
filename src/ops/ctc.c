/* Connectionist temporal classification: the loss, and prefix beam search. */
#include <inttypes.h>
#include <math.h>

#include "ops/neural/loss.h"
#include "ops/neural/recurrence.h"

/* The logarithm of zero. Being finite, it makes no NaN in a difference or a gradient. */
#define NEVER (-1e28)

static trm_tensor *is_possible(trm_builder *b, trm_tensor *x) {
  return trm_unary(b, TRM_NOT, trm_with(b, TRM_LE, x, NEVER / 2));
}

static trm_tensor *log_sum(trm_builder *b, trm_tensors terms) {
  trm_tensor *top = terms.at[0], *sum = NULL;
  for (int i = 1; i < terms.count; i++) top = trm_binary(b, TRM_MAXIMUM, top, terms.at[i]);
  for (int i = 0; i < terms.count; i++)
    sum = trm_plus(b, sum, trm_unary(b, TRM_EXP, trm_sub(b, terms.at[i], top)));
  return trm_add(b, top, trm_unary(b, TRM_LOG, sum));
}

static trm_tensor *both(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  return trm_binary(b, TRM_AND, x, y);
}

/* Checks the log-probabilities, [time, batch, classes], and gives the blank class. */
static int64_t blank_of(const trm_op *op) {
  const trm_tensor *x = op->inputs.at[0];
  trm_require_float(x, "the input");
  trm_require_rank(x, "the input", 3, 3);
  int64_t blank = trm_attr_int(op, "blank", 0);
  TRM_REQUIRE(blank >= 0 && blank < x->type.dims[2], "%s has no class %" PRId64 " to be the blank",
              trm_show(&x->type).text, blank);
  return blank;
}

/* As int32[1,batch,1]. */
static trm_tensor *lengths_of(trm_builder *b, const trm_op *op, int input) {
  trm_tensor *lengths = op->inputs.at[input];
  trm_require_integer(lengths, "a length tensor");
  trm_require_shape(lengths, "a length tensor", TRM_DIMS(op->inputs.at[0]->type.dims[1]));
  return trm_laid_along(b, trm_cast(b, lengths, TRM_INT32), 1, 3);
}

static trm_tensor *live_steps(trm_builder *b, const trm_op *op, int input) {
  trm_tensor *times = trm_counting_along(b, TRM_INT32, op->inputs.at[0]->type.dims[0], 0, 3);
  trm_tensor *lengths = lengths_of(b, op, input);
  trm_check_lengths(b, op->inputs.at[input], "input length", op->inputs.at[0], 0);
  return trm_binary(b, TRM_LT, times, lengths);
}

/* The state has the log-probability of each position in the labels, with blanks around each. */
static void step_alignments(trm_builder *b, const trm_op *op, trm_tensor **x, trm_tensor **out) {
  (void)op;
  trm_tensor *alpha = x[0], *emitted = x[1], *is_live = x[2], *may_skip = x[3];
  trm_tensor *skipping =
      trm_only_where(b, may_skip, trm_pad_axis(b, alpha, 2, 2, -2, NEVER), NEVER);
  trm_tensor *reached =
      log_sum(b, TRM_LIST(alpha, trm_pad_axis(b, alpha, 2, 1, -1, NEVER), skipping));
  out[0] = trm_select(b, is_live, trm_add(b, reached, emitted), alpha);
}

static const trm_cell alignments = {TRM_CELL_DEF("CtcSteps", 4, ""), 1, 2, 0, step_alignments};

/* What pads a target may be any number. */
static void check_targets(trm_builder *b, const trm_op *op) {
  trm_tensor *labels = op->inputs.at[1];
  trm_tensor *lengths = trm_reshape(b, lengths_of(b, op, 3), TRM_DIMS(labels->type.dims[0], 1));
  trm_tensor *is_used =
      trm_binary(b, TRM_LT, trm_iota(b, TRM_INT32, labels->type.dims[1]), lengths);
  trm_check_lengths(b, op->inputs.at[3], "target length", labels, 1);
  trm_check_positions(b, trm_only_where(b, is_used, labels, 0), "label", op->inputs.at[0], 2);
}

static void expand_ctc(trm_builder *b, const trm_op *op, trm_tensor **out) {
  double blank = (double)blank_of(op);
  trm_tensor *x = trm_widen(b, op->inputs.at[0]), *labels = op->inputs.at[1];
  trm_require_integer(labels, "the target tensor");
  trm_require_rank(labels, "the target tensor", 2, 2);
  int64_t batch = x->type.dims[1], longest = labels->type.dims[1];
  trm_require_shape(labels, "the target tensor", TRM_DIMS(batch, longest));
  check_targets(b, op);
  labels =
      trm_pad_axis(b, trm_unsqueeze(b, trm_cast(b, labels, TRM_INT32), 1U << 2), 2, 1, 0, blank);
  labels = trm_pad_axis(b, trm_reshape(b, labels, TRM_DIMS(1, batch, 2 * longest)), 2, 0, 1, blank);
  trm_tensor *may_skip = trm_binary(b, TRM_NE, labels, trm_pad_axis(b, labels, 2, 2, -2, blank));
  trm_tensor *emitted = trm_with(b, TRM_MAXIMUM, trm_gather(b, x, labels, 2), NEVER);
  trm_tensor *start = trm_full(b, &(trm_type){x->type.dtype, 3, {1, batch, 1}}, 0);
  start = trm_pad_axis(b, start, 2, 0, 2 * longest, NEVER);
  trm_tensor *alpha =
      trm_recur(b, &alignments, TRM_LIST(start, emitted, live_steps(b, op, 2), may_skip),
                TRM_NO_ATTRS)
          .at[0];

  trm_tensor *lengths = lengths_of(b, op, 3), *end = trm_scaled(b, lengths, 2);
  trm_tensor *on_label = trm_gather(b, trm_pad_axis(b, alpha, 2, 1, -1, NEVER), end, 2);
  trm_tensor *gain = log_sum(b, TRM_LIST(trm_gather(b, alpha, end, 2), on_label));
  trm_tensor *loss = trm_only_where(b, is_possible(b, gain), trm_unary(b, TRM_NEG, gain),
                                    trm_attr_int(op, "zeroInfinity", 0) ? 0 : INFINITY);
  if (trm_loss_reduction(op) == TRM_LOSS_MEAN)
    loss = trm_div(b, loss, trm_cast_like(b, trm_with(b, TRM_MAXIMUM, lengths, 1), loss));
  int64_t dtype = trm_attr_int(op, "outDataType", 0);
  if (!dtype) dtype = op->inputs.at[0]->type.dtype;
  TRM_REQUIRE(dtype > 0 && dtype < INT32_MAX && trm_is_float((trm_dtype)dtype),
              "'outDataType' must be a float type");
  out[0] =
      trm_cast(b, trm_reduce_loss(b, op, trm_reshape(b, loss, TRM_DIMS(batch))), (trm_dtype)dtype);
}

/* Each state is [1, batch, beams, 1], but for the labels, which -1 pads to the number of steps.
 * The two scores are those of the alignments that end on a blank and on a label. */
enum { LABELS, LENGTH, ON_BLANK, ON_LABEL, STATES, SCORES = STATES, IS_LIVE, OPERANDS };

static trm_tensor *is_at(trm_builder *b, const trm_tensor *labels, trm_tensor *position) {
  return trm_binary(b, TRM_EQ, trm_iota(b, TRM_INT32, labels->type.dims[3]), position);
}

/* The beam that each one extends by one label, or else the number of beams. */
static trm_tensor *parents_of(trm_builder *b, trm_tensor **x, trm_tensor *total) {
  int64_t beams = total->type.dims[2];
  trm_tensor *is_last = is_at(b, x[LABELS], trm_with(b, TRM_SUB, x[LENGTH], 1));
  trm_tensor *stems = trm_select(b, is_last, trm_like(b, x[LABELS], -1), x[LABELS]);
  trm_tensor *same =
      trm_binary(b, TRM_EQ, trm_unsqueeze(b, stems, 1U << 3), trm_unsqueeze(b, x[LABELS], 1U << 2));
  same = trm_squeeze(b, trm_reduce(b, TRM_AND, same, 1U << 4), 1U << 4);
  trm_tensor *is_real = is_possible(b, total);
  same = both(b, both(b, same, trm_swap_axes(b, is_real, 2, 3)),
              both(b, is_real, trm_with(b, TRM_NE, x[LENGTH], 0)));
  return trm_reduce(b, TRM_MINIMUM,
                    trm_only_where(b, same, trm_iota(b, TRM_INT32, beams), (double)beams), 1U << 3);
}

/* The candidates are each beam followed by each class; the blank stands for the beam as it is. */
static void step_beams(trm_builder *b, const trm_op *op, trm_tensor **x, trm_tensor **out) {
  int64_t batch = x[LENGTH]->type.dims[1], beams = x[LENGTH]->type.dims[2];
  int64_t classes = x[SCORES]->type.dims[3], blank = trm_attr_int(op, "blank", 0);
  trm_type list = {0, 4, {1, batch, beams * classes, 1}};
  trm_tensor *each = trm_iota(b, TRM_INT32, classes),
             *total = log_sum(b, TRM_LIST(x[ON_BLANK], x[ON_LABEL]));
  trm_tensor *last = trm_gather(b, x[LABELS], trm_with(b, TRM_SUB, x[LENGTH], 1), 3);
  trm_tensor *grown =
      trm_add(b, x[SCORES], trm_select(b, trm_binary(b, TRM_EQ, each, last), x[ON_BLANK], total));
  /* A candidate that spells another beam joins that beam. */
  trm_tensor *parent = parents_of(b, x, total);
  trm_tensor *twin =
      trm_add(b, trm_scaled(b, parent, (double)classes), trm_with(b, TRM_MAXIMUM, last, 0));
  trm_tensor *listed = trm_reshape_as(b, grown, &list);
  trm_tensor *joining = trm_only_where(b, trm_with(b, TRM_LT, parent, (double)beams),
                                       trm_gather(b, listed, twin, 2), NEVER);
  listed = trm_scatter(b, listed, twin, trm_full(b, &total->type, NEVER), 2, TRM_SET);
  trm_tensor *on_blank = trm_add(b, total, trm_slice(b, x[SCORES], 3, blank, 1, 1));
  trm_tensor *on_label =
      log_sum(b, TRM_LIST(trm_add(b, x[ON_LABEL], trm_gather(b, x[SCORES], last, 3)), joining));
  grown =
      trm_select(b, trm_with(b, TRM_EQ, each, (double)blank),
                 log_sum(b, TRM_LIST(on_blank, on_label)), trm_reshape_as(b, listed, &grown->type));
  listed = trm_reshape_as(b, grown, &list);

  trm_tensor *best = trm_cast(b, trm_ranked(b, listed, 2, true, 0, beams), TRM_INT32);
  trm_tensor *source = trm_with(b, TRM_DIV, best, (double)classes),
             *label = trm_with(b, TRM_REM, best, (double)classes);
  trm_tensor *grows = trm_with(b, TRM_NE, label, (double)blank),
             *length = trm_gather(b, x[LENGTH], source, 2);
  out[LABELS] = trm_select(b, both(b, grows, is_at(b, x[LABELS], length)), label,
                           trm_gather(b, x[LABELS], source, 2));
  out[LENGTH] = trm_add(b, length, trm_cast(b, grows, TRM_INT32));
  out[ON_BLANK] =
      trm_select(b, grows, trm_like(b, total, NEVER), trm_gather(b, on_blank, source, 2));
  out[ON_LABEL] =
      trm_select(b, grows, trm_gather(b, listed, best, 2), trm_gather(b, on_label, source, 2));
  for (int i = 0; i < STATES; i++) out[i] = trm_select(b, x[IS_LIVE], out[i], x[i]);
}

static const trm_cell search = {TRM_CELL_DEF("CtcBeamSteps", OPERANDS, "blank"), STATES, 2, 0,
                                step_beams};

static void expand_beam_search(trm_builder *b, const trm_op *op, trm_tensor **out) {
  int64_t blank = blank_of(op), beams = trm_attr_size(op, "beam_width", 100),
          paths = trm_attr_size(op, "top_paths", 1);
  TRM_REQUIRE(paths <= beams, "'top_paths' cannot be more than 'beam_width'");
  trm_tensor *scores = op->inputs.at[0], *x[OPERANDS];
  const int64_t *dims = scores->type.dims;
  x[LABELS] = trm_full(b, &(trm_type){TRM_INT32, 4, {1, dims[1], beams, dims[0]}}, -1);
  x[LENGTH] = trm_full(b, &(trm_type){TRM_INT32, 4, {1, dims[1], beams, 1}}, 0);
  trm_tensor *certain = trm_full(b, &(trm_type){scores->type.dtype, 4, {1, dims[1], 1, 1}}, 0);
  x[ON_BLANK] = trm_pad_axis(b, certain, 2, 0, beams - 1, NEVER);
  x[ON_LABEL] = trm_full(b, &x[ON_BLANK]->type, NEVER);
  x[SCORES] = trm_unsqueeze(b, trm_with(b, TRM_MAXIMUM, scores, NEVER), 1U << 2);
  x[IS_LIVE] = trm_unsqueeze(b, live_steps(b, op, 1), 1U << 2);
  trm_tensors found =
      trm_recur(b, &search, (trm_tensors){x, OPERANDS, 0}, TRM_ATTRS(TRM_INT("blank", blank)));
  for (int i = 0; i < STATES; i++)
    x[i] = trm_slice(b, trm_pick(b, found.at[i], 0, 0), 1, 0, paths, 1);
  trm_tensor *total = log_sum(b, TRM_LIST(x[ON_BLANK], x[ON_LABEL]));
  out[0] = trm_pick(b, trm_only_where(b, is_possible(b, total), total, -INFINITY), 2, 0);
  out[1] = trm_cast(b, trm_pick(b, x[LENGTH], 2, 0), TRM_UINT32);
  out[2] = trm_cast(b, trm_with(b, TRM_MAXIMUM, x[LABELS], 0), TRM_UINT32);
}

const trm_op_def trm_ctc_ops[] = {
    {"Ctc", 4, 4, "blank outDataType reduction zeroInfinity", 0, expand_ctc},
    {"CtcBeamSearchDecoder", 2, 2, "beam_width blank top_paths",
     TRM_OP_WIDENS | TRM_OP_STOPS_GRADIENT | TRM_OP_UNCHECKED, expand_beam_search},
    {0},
};
