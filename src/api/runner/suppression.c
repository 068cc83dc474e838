/* NonMaxSuppression: for each image and class, the best boxes that do not overlap a better one. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/runner/interpret.h"

enum { BOXES, SCORES, MOST_PER_CLASS, MOST_OVERLAP, LEAST_SCORE };

typedef struct {
  float low[2], high[2];
} box;

typedef struct {
  float score;
  int64_t index;
} candidate;

/* A row of the result. */
typedef struct {
  int64_t image, class, index;
} pick;

static float float_at(const trm_value *x, int64_t index) {
  return (float)trm_load(x->type.dtype, x->data, index).f;
}

/* From two opposite corners, or from a centre and two sides. */
static box box_at(const trm_value *boxes, int64_t index, bool is_centred) {
  box result;
  for (int i = 0; i < 2; i++) {
    float first = float_at(boxes, 4 * index + i), second = float_at(boxes, 4 * index + 2 + i);
    result.low[i] = is_centred ? first - second / 2 : fminf(first, second);
    result.high[i] = is_centred ? first + second / 2 : fmaxf(first, second);
  }
  return result;
}

static float area_of(const box *b) { return (b->high[0] - b->low[0]) * (b->high[1] - b->low[1]); }

/* Intersection over union. */
static float overlap_of(const box *a, const box *b) {
  box both;
  for (int i = 0; i < 2; i++) {
    both.low[i] = TRM_MAX(a->low[i], b->low[i]);
    both.high[i] = TRM_MIN(a->high[i], b->high[i]);
    if (both.high[i] <= both.low[i]) return 0;
  }
  return area_of(&both) / (area_of(a) + area_of(b) - area_of(&both));
}

/* NaN comes last. */
static int best_first(const void *first, const void *second) {
  const candidate *a = first, *b = second;
  int order = (a->score < b->score) - (a->score > b->score) + !!isnan(a->score) - !!isnan(b->score);
  return order ? order : (a->index > b->index) - (a->index < b->index);
}

static void check_operands(const trm_type *boxes, const trm_type *scores) {
  TRM_REQUIRE(trm_is_float(boxes->dtype) && trm_is_float(scores->dtype) && boxes->rank == 3 &&
                  scores->rank == 3 && boxes->dims[2] == 4 && boxes->dims[0] == scores->dims[0] &&
                  boxes->dims[1] == scores->dims[2],
              "needs boxes [images,n,4] and scores [images,classes,n], but has %s and %s",
              trm_show(boxes).text, trm_show(scores).text);
}

static float float_input(const trm_task *task, int index, const char *role) {
  return (float)trm_only_element(trm_task_input(task, index), TRM_FLOAT64, role, (trm_scalar){0}).f;
}

void trm_suppress_boxes(trm_task *task) {
  const trm_value *boxes = trm_tensor_input(task, BOXES), *scores = trm_tensor_input(task, SCORES);
  check_operands(&boxes->type, &scores->type);
  bool is_centred = trm_take_int(&task->attrs, "center_point_box", 0);
  int64_t most = trm_only_element(trm_task_input(task, MOST_PER_CLASS), TRM_INT64,
                                  "limit for a class", (trm_scalar){0})
                     .i;
  float most_overlap = float_input(task, MOST_OVERLAP, "threshold of overlap");
  float least_score = float_input(task, LEAST_SCORE, "threshold of scores");
  TRM_REQUIRE(most_overlap >= 0 && most_overlap <= 1,
              "the threshold of overlap must be from 0 to 1, but is %g", most_overlap);

  int64_t classes = scores->type.dims[1], count = scores->type.dims[2];
  candidate *candidates = TRM_NEW(trm_scratch(), candidate, count);
  box *kept = TRM_NEW(trm_scratch(), box, count);
  TRM_VEC(pick) picks = {0};
  for (int64_t row = 0; count && row < scores->type.dims[0] * classes; row++) {
    int64_t good = 0, kept_count = 0;
    for (int64_t i = 0; i < count; i++) {
      float score = float_at(scores, row * count + i);
      if (!trm_task_input(task, LEAST_SCORE) || score > least_score)
        candidates[good++] = (candidate){score, i};
    }
    qsort(candidates, (size_t)good, sizeof *candidates, best_first);
    for (int64_t i = 0; i < good && kept_count < most; i++) {
      box next = box_at(boxes, row / classes * count + candidates[i].index, is_centred);
      int64_t better = 0;
      while (better < kept_count && !(overlap_of(&next, &kept[better]) > most_overlap)) better++;
      if (better < kept_count) continue;
      kept[kept_count++] = next;
      TRM_PUSH(trm_scratch(), picks, (pick){row / classes, row % classes, candidates[i].index});
    }
  }
  trm_datum *y = trm_new_tensor(task->outputs->at, &(trm_type){TRM_INT64, 2, {picks.count, 3}});
  y->varying = 1U << 0;
  if (picks.count) memcpy(y->value.data, picks.at, (size_t)picks.count * sizeof *picks.at);
}
