#include "backend/cpu/winograd.h"

#include "backend/cpu/cpu.h"
#include "runtime/cpu/winograd/heads.h"

enum { FEWEST_CHANNELS = 16 };

/* Roughly, cycles for each vector of weights: the products or else the wait for the weights to come
 * from memory, then the transforms of the weights and of the pixels. */
static double cost(const trm_tiling *t, int64_t in, int64_t out, bool has_static_weights) {
  double pixels = (double)(t->images * t->height * t->width), tiles = (double)t->tiles;
  double preparing = has_static_weights ? 0 : 12;
  if (!t->size) return TRM_TAPS * (TRM_MAX(pixels, 16) + preparing);
  return (double)t->points *
         (TRM_MAX(tiles, 16) + preparing + 10 * tiles * (1 / (double)in + 1 / (double)out));
}

/* The size is 0 if the plain way is better, or the only one. */
static trm_tiling choose_tiling(const trm_program *program, const trm_type *image,
                                const int64_t *taps, int64_t out, const trm_conv_params *p,
                                bool has_static_weights) {
  trm_tiling best = {0};
  int64_t in = image->dims[image->rank - 1];
  if (image->dtype != TRM_FLOAT32 || image->rank != 5 || p->groups > 1 || in % 16 || out % 16 ||
      TRM_MIN(in, out) < FEWEST_CHANNELS || trm_is_disabled(program, "winograd"))
    return best;
  for (int i = 0; i < 2; i++)
    if (taps[i] != 3 || p->strides[i] != 1 || p->dilations[i] != 1) return best;
  trm_size sizes[] = {image->dims[0], image->dims[1], image->dims[2]};
  for (int i = 0; i < 2; i++)
    sizes[i + 1] =
        trm_size_add(trm_size_add(sizes[i + 1], p->before[i]), trm_size_sub(p->after[i], 2));
  best.images = trm_hint(sizes[0]);
  best.height = trm_hint(sizes[1]);
  best.width = trm_hint(sizes[2]);
  for (int64_t size = 2; size <= 4; size += 2) {
    trm_tiling t = best;
    t.transforms = &program->target->isa->winograd[size / 4];
    t.size = size;
    t.points = (size + 2) * (size + 2);
    trm_count_tiles(&t);
    if (cost(&t, in, out, has_static_weights) < 0.9 * cost(&best, in, out, has_static_weights))
      best = t;
  }
  best.images = sizes[0];
  best.height = sizes[1];
  best.width = sizes[2];
  return best;
}

/* Fills in `squares->image`, and gives the tensor that it is a view of. */
static trm_tensor *cut_into_squares(trm_builder *b, trm_tensor *image, trm_squares *squares) {
  trm_tensor *base = trm_axis_view(image, &squares->image);
  if (squares->image.run[4].stride == 1) return base;
  return trm_axis_view(trm_dense(b, image), &squares->image);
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
  int64_t in = w->type.dims[w->type.rank - 2], out = w->type.dims[w->type.rank - 1];
  trm_tiling t = choose_tiling(program, &image->type, &w->type.dims[1], out, p, has_static_weights);
  if (!t.size) return NULL;
  trm_winograd_head c = {
      {&trm_winograd_kind, out},
      {t, .source = trm_panels_for(b, in * TRM_TAPS, out), .panels = trm_panels_for(b, in, out)},
      {&t.transforms->of_image, t.size + 2, p->before[0], p->before[1]}};
  /* Weights that change, and that few blocks use, are transformed by each. */
  c.is_prepared = has_static_weights || t.tiles > 128;
  image = cut_into_squares(b, image, &c.squares);
  w = trm_stack_of(trm_reshape(b, trm_move_axis(b, w, 3, 1), TRM_DIMS(1, in * TRM_TAPS, out)),
                   &c.w.stack);
  trm_type result = {TRM_FLOAT32, 5, {t.images, t.height, t.width, 1, out}};
  trm_tensors inputs = c.is_prepared ? TRM_LIST(image, w, prepared(b, w, c.w)) : TRM_LIST(image, w);
  return trm_emit_primitive(b, &trm_head_def, inputs, &c, sizeof c, &result);
}

trm_tensor *trm_winograd_weight_gradient(trm_builder *b, const trm_program *program,
                                         trm_tensor *image, trm_tensor *dy, const trm_type *w,
                                         const trm_conv_params *p) {
  int64_t out = w->dims[0], in = w->dims[1];
  trm_tiling t = choose_tiling(program, &image->type, &w->dims[2], out, p, false);
  if (!t.size) return NULL;
  trm_winograd_gradient_head g = {{&trm_winograd_gradient_kind, in * TRM_TAPS},
                                  t,
                                  {&t.transforms->of_image, t.size + 2, p->before[0], p->before[1]},
                                  {&t.transforms->of_gradient, t.size},
                                  trm_panels_for(b, TRM_WINOGRAD_GRADIENT_DEPTH, in),
                                  out};
  trm_start_winograd_gradient(&g, program->threads);
  image = cut_into_squares(b, image, &g.image);
  dy = cut_into_squares(b, dy, &g.gradient);
  trm_type result = {TRM_FLOAT32, 3, {g.parts, out, in * TRM_TAPS}};
  trm_tensor *sums =
      trm_emit_primitive(b, &trm_head_def, TRM_LIST(image, dy), &g, sizeof g, &result);
  return trm_reshape_as(b, g.parts > 1 ? trm_reduce(b, TRM_ADD, sums, 1) : sums, w);
}
