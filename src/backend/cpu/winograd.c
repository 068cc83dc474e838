#include "backend/cpu/winograd.h"

#include "backend/cpu/cpu.h"
#include "runtime/cpu/winograd/heads.h"

enum { FEWEST_CHANNELS = 16, LEAST_WAIT = 16 };

/* How many vectors a core could multiply while one comes from memory. */
static double memory_wait(const trm_isa *isa) {
  int64_t wait = isa->lanes * (int64_t)sizeof(float) / trm_this_machine()->fetched_bytes;
  return (double)TRM_MAX(wait, LEAST_WAIT);
}

/* Roughly, multiplications for each vector of weights: the products or else the wait for the
 * weights to come from memory, then the transforms of the weights and of the pixels. */
static double cost(const trm_tiling *t, int64_t in, int64_t out, double wait,
                   bool has_static_weights) {
  double pixels = (double)(t->images * t->height * t->width), tiles = (double)t->tiles;
  double preparing = has_static_weights ? 0 : 12;
  if (!t->size) return TRM_TAPS * (TRM_MAX(pixels, wait) + preparing);
  return (double)t->points *
         (TRM_MAX(tiles, wait) + preparing + 10 * tiles * (1 / (double)in + 1 / (double)out));
}

/* A convolution of images, or of volumes as stacks of images. */
typedef struct {
  int y;      /* The first of the two spatial axes that are tiled. */
  int64_t in; /* Channels, times the taps along a volume's depth. */
  int64_t out, dilation;
  trm_type result;
} problem;

/* False unless the last two spatial axes have 3 taps, a stride of 1 and one dilation, with whole
 * vectors. */
static bool describe(const trm_program *program, const trm_type *image, const int64_t *taps,
                     int64_t out, const trm_conv_params *p, problem *out_problem) {
  int rank = image->rank - 3, y = rank - 2;
  int64_t in = image->dims[rank + 2];
  if (image->dtype != TRM_FLOAT32 || y < 0 || y > 1 || p->groups > 1 || in % 16 || out % 16 ||
      TRM_MIN(in, out) < FEWEST_CHANNELS || trm_is_disabled(program, "winograd"))
    return false;
  for (int i = y; i < rank; i++)
    if (taps[i] != 3 || p->strides[i] != 1 || p->dilations[i] != p->dilations[y]) return false;
  *out_problem = (problem){y, y ? in * taps[0] : in, out, p->dilations[y],
                           trm_convolved_type(image, taps, out, p)};
  return true;
}

/* The size is 0 if the plain way is better. */
static trm_tiling choose_tiling(const trm_program *program, const problem *c,
                                bool has_static_weights) {
  const trm_size *dims = c->result.dims;
  trm_size sizes[] = {trm_size_product(dims, c->y + 1), dims[c->y + 1], dims[c->y + 2]};
  int64_t in = c->in, out = c->out;
  double wait = memory_wait(program->target->isa);
  trm_tiling best = {.dilation = c->dilation};
  best.images = trm_hint(sizes[0]);
  best.height = trm_hint(sizes[1]);
  best.width = trm_hint(sizes[2]);
  for (int64_t size = 2; size <= 4; size += 2) {
    trm_tiling t = best;
    t.transforms = &program->target->isa->winograd[size / 4];
    t.size = size;
    t.points = (size + 2) * (size + 2);
    trm_count_tiles(&t);
    if (cost(&t, in, out, wait, has_static_weights) <
        0.9 * cost(&best, in, out, wait, has_static_weights))
      best = t;
  }
  best.images = sizes[0];
  best.height = sizes[1];
  best.width = sizes[2];
  return best;
}

/* A result's gradient is read pixel for pixel. */
static const trm_conv_params POINTWISE = {.groups = 1, .strides = {1}, .dilations = {1}};

/* Fills in where the pixels lie, and gives the tensor that has them. */
static trm_tensor *cut_into_squares(trm_builder *b, trm_tensor *image, const problem *c,
                                    const trm_conv_params *p, trm_squares *squares) {
  trm_view *view = &squares->image;
  trm_tensor *base = trm_axis_view(image, view);
  if (view->run[view->rank - 1].stride != 1) base = trm_axis_view(trm_dense(b, image), view);
  squares->top = p->before[c->y];
  squares->left = p->before[c->y + 1];
  if (!c->y) return base;
  squares->slices = (trm_slices){.count = c->result.dims[1],
                                 .stride = p->strides[0],
                                 .dilation = p->dilations[0],
                                 .front = p->before[0],
                                 .depth = view->run[1]};
  view->rank--;
  for (int i = 1; i < view->rank; i++) view->run[i] = view->run[i + 1];
  return base;
}

static trm_tensor *prepared(trm_builder *b, trm_tensor *source, trm_winograd_weights w) {
  /* With nothing of the image in its parameters, all sizes share the result. */
  w.t = (trm_tiling){w.t.transforms, w.t.size, w.t.points};
  static const trm_op_def def = {"WinogradWeights", .routine = &trm_winograd_weights_routine};
  trm_type result = {TRM_FLOAT32, 2, {w.panels.count, trm_panel_floats(&w)}};
  return trm_emit_primitive(b, &def, TRM_LIST(source), &w, sizeof w, &result);
}

trm_tensor *trm_winograd_convolve(trm_builder *b, const trm_program *program, trm_tensor *image,
                                  trm_tensor *w, const trm_conv_params *p,
                                  bool has_static_weights) {
  problem whole;
  if (!describe(program, &image->type, &w->type.dims[1], w->type.dims[w->type.rank - 1], p, &whole))
    return NULL;
  trm_tiling t = choose_tiling(program, &whole, has_static_weights);
  if (!t.size) return NULL;
  int64_t in = whole.in, out = whole.out;
  trm_winograd_head c = {
      {&trm_winograd_kind, out},
      {t, .source = trm_panels_for(b, in * TRM_TAPS, out), .panels = trm_panels_for(b, in, out)},
      {&t.transforms->of_image, t.size + 2}};
  /* Weights that change, and that few blocks use, are transformed by each. */
  c.is_prepared = has_static_weights || t.tiles > 128;
  image = cut_into_squares(b, image, &whole, p, &c.squares);
  w = trm_stack_of(
      trm_reshape(b, trm_move_axis(b, w, -2, whole.y + 1), TRM_DIMS(1, in * TRM_TAPS, out)),
      &c.w.stack);
  trm_tensors inputs = c.is_prepared ? TRM_LIST(image, w, prepared(b, w, c.w)) : TRM_LIST(image, w);
  return trm_emit_primitive(b, &trm_head_def, inputs, &c, sizeof c, &whole.result);
}

trm_tensor *trm_winograd_weight_gradient(trm_builder *b, const trm_program *program,
                                         trm_tensor *image, trm_tensor *dy, const trm_type *w,
                                         const trm_conv_params *p) {
  problem whole;
  if (!describe(program, &image->type, &w->dims[2], w->dims[0], p, &whole)) return NULL;
  trm_tiling t = choose_tiling(program, &whole, false);
  if (!t.size) return NULL;
  int64_t in = whole.in, out = whole.out;
  trm_winograd_gradient_head g = {{&trm_winograd_gradient_kind, in * TRM_TAPS},
                                  t,
                                  {&t.transforms->of_image, t.size + 2},
                                  {&t.transforms->of_gradient, t.size},
                                  trm_panels_for(b, TRM_WINOGRAD_GRADIENT_DEPTH, in),
                                  out};
  trm_start_winograd_gradient(&g, program->threads);
  image = cut_into_squares(b, image, &whole, p, &g.image);
  dy = cut_into_squares(b, dy, &whole, &POINTWISE, &g.gradient);
  trm_type result = {TRM_FLOAT32, 3, {g.parts, out, in * TRM_TAPS}};
  trm_tensor *sums =
      trm_emit_primitive(b, &trm_head_def, TRM_LIST(image, dy), &g, sizeof g, &result);
  if (g.parts > 1) sums = trm_reduce(b, TRM_ADD, sums, 1);
  sums = trm_reshape(b, sums, TRM_DIMS(out, in / w->dims[1], w->dims[1], TRM_TAPS));
  return trm_reshape_as(b, trm_dense(b, trm_swap_axes(b, sums, 1, 2)), w);
}
