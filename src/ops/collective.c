/* Ops between replicas, and between the IPUs of one. `groups` has an entry for each replica, and
 * replicas with equal entries form a group. */
#include "ops/common.h"

typedef enum { ADD, MEAN, MUL, MIN, MAX, AND, OR, SQUARE_ADD, LOCAL } reducer;
static const trm_fn combiners[] = {TRM_ADD,     TRM_ADD, TRM_MUL, TRM_MINIMUM,
                                   TRM_MAXIMUM, TRM_AND, TRM_OR,  TRM_ADD};

static reducer declared_reducer(const trm_op *op) {
  if (op->def->variant == LOCAL) return LOCAL;
  return (reducer)trm_attr_choice(op, "op", "add mean mul min max and or square_add local");
}

static reducer reducer_of(const trm_op *op) {
  return trm_attr_int(op, "identical_inputs", 0) ? LOCAL : declared_reducer(op);
}

static trm_ints groups_of(const trm_op *op) {
  trm_ints groups = trm_required_ints(op, "groups");
  TRM_REQUIRE(groups.count, "'groups' needs an entry for each replica");
  return groups;
}

/* How many replicas below `end` share a group with `replica`. */
static int fellows(trm_ints groups, int replica, int end) {
  int count = 0;
  for (int i = 0; i < end; i++) count += groups.at[i] == groups.at[replica];
  return count;
}

static int members_of(const trm_op *op) {
  trm_ints groups = groups_of(op);
  int count = fellows(groups, 0, groups.count);
  for (int i = 1; i < groups.count; i++)
    TRM_REQUIRE(fellows(groups, i, groups.count) == count, "the replica groups differ in size");
  return count;
}

/* The entry along `axis` that has this replica's place in its group. */
static trm_tensor *own_entry(trm_builder *b, const trm_op *op, trm_tensor *x, int axis) {
  trm_ints groups = groups_of(op);
  int64_t *places = TRM_NEW(trm_scratch(), int64_t, groups.count);
  for (int i = 0; i < groups.count; i++) places[i] = fellows(groups, i, i);
  trm_tensor *place = trm_take(b, trm_int_vector(b, groups.count, places), trm_replica_index(b), 0);
  return trm_take(b, x, place, axis);
}

/* What one member brings to the reduction. */
static trm_tensor *contribution(trm_builder *b, reducer how, trm_tensor *x) {
  if (how == AND || how == OR) return trm_cast(b, x, TRM_BOOL);
  x = trm_widen(b, x);
  return how == SQUARE_ADD ? trm_mul(b, x, x) : x;
}

static trm_tensor *finish(trm_builder *b, reducer how, trm_tensor *total, int members,
                          trm_dtype dtype) {
  return trm_cast(b, how == MEAN ? trm_with(b, TRM_DIV, total, members) : total, dtype);
}

static trm_tensor *all_reduce(trm_builder *b, const trm_op *op, reducer how, trm_tensor *x) {
  if (how == LOCAL) return x;
  trm_tensor *total = trm_collective(b, combiners[how], contribution(b, how, x), groups_of(op));
  return finish(b, how, total, members_of(op), x->type.dtype);
}

/* One member's gradient, from the sum of all members' output gradients. */
static trm_tensor *share(trm_builder *b, const trm_op *op, trm_tensor *x, trm_tensor *total,
                         int members) {
  /* Either flag swaps the two passes, as Graphcore defines it: the one that reduces takes `op`. */
  if (trm_attr_int(op, "identical_grad_inputs", 0)) return total;
  reducer how = declared_reducer(op);
  if (how == ADD || how == LOCAL) return total;
  if (how == MEAN) return trm_with(b, TRM_DIV, total, members);
  if (how == SQUARE_ADD) return trm_mul(b, trm_add(b, x, x), total);
  trm_raise(TRM_UNSUPPORTED, "has no gradient for '%s'", trm_attr_string(op, "op", ""));
}

/* Whether the backward pass adds up the members' gradients. */
static bool sums_gradients(const trm_op *op) {
  if (trm_attr_int(op, "identical_grad_inputs", 0)) return false;
  return trm_attr_int(op, "identical_inputs", 0) || reducer_of(op) != LOCAL;
}

static void expand_all_reduce(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = all_reduce(b, op, reducer_of(op), op->inputs.at[0]);
}

static void differentiate_all_reduce(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *total = all_reduce(b, op, sums_gradients(op) ? ADD : LOCAL, g->dy[0]);
  g->dx[0] = share(b, op, g->x[0], total, members_of(op));
}

static void expand_all_gather(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_collective(b, TRM_SET, op->inputs.at[0], groups_of(op));
}

/* As on an IPU, the members are taken to have one gradient, so nothing is summed. */
static void differentiate_all_gather(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  g->dx[0] = own_entry(b, op, g->dy[0], 0);
}

/* This replica's equal share of the flattened result, which is padded with zeros. */
static void expand_reduce_scatter(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = trm_reshape(b, all_reduce(b, op, reducer_of(op), op->inputs.at[0]), TRM_DIMS(-1));
  int64_t members = members_of(op), size = (trm_elements(x) + members - 1) / members;
  x = trm_pad(b, x, &(int64_t){0}, &(int64_t){size * members - trm_elements(x)}, NULL);
  out[0] = own_entry(b, op, trm_reshape(b, x, TRM_DIMS(members, size)), 0);
}

static void differentiate_reduce_scatter(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *all =
      trm_reshape(b, trm_collective(b, TRM_SET, g->dy[0], groups_of(op)), TRM_DIMS(-1));
  all = trm_reshape_as(b, trm_slice(b, all, 0, 0, trm_elements(g->x[0]), 1), &g->x[0]->type);
  g->dx[0] = share(b, op, g->x[0], all, members_of(op));
}

/* Entry i of the result is what member i has at this replica's place. */
static trm_tensor *all_to_all(trm_builder *b, const trm_op *op, trm_tensor *x) {
  TRM_REQUIRE(x->type.rank && x->type.dims[0] == members_of(op),
              "the first axis of %s must count the %d members of a group", trm_show(&x->type).text,
              members_of(op));
  return own_entry(b, op, trm_collective(b, TRM_SET, x, groups_of(op)), 1);
}

static void expand_all_to_all(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = all_to_all(b, op, op->inputs.at[0]);
}

static void differentiate_all_to_all(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  g->dx[0] = all_to_all(b, op, g->dy[0]);
}

static void expand_replica_index(trm_builder *b, const trm_op *op, trm_tensor **out) {
  (void)op;
  out[0] = trm_replica_index(b);
}

/* Between IPUs: an output for each input. */
static void expand_local_all_reduce(trm_builder *b, const trm_op *op, trm_tensor **out) {
  const trm_type *type = &op->inputs.at[0]->type;
  int count = op->inputs.count;
  reducer how = reducer_of(op);
  TRM_REQUIRE(op->outputs.count == count, "has %d inputs, but %d outputs", count,
              op->outputs.count);
  trm_tensor *total = NULL;
  for (int i = 0; i < count; i++) {
    out[i] = op->inputs.at[i];
    TRM_REQUIRE(trm_same_type(&out[i]->type, type), "operands %s and %s must have one type",
                trm_show(type).text, trm_show(&out[i]->type).text);
    if (how == LOCAL) continue;
    trm_tensor *term = contribution(b, how, out[i]);
    total = total ? trm_binary(b, combiners[how], total, term) : term;
  }
  if (total) total = finish(b, how, total, count, type->dtype);
  for (int i = 0; total && i < count; i++) out[i] = total;
}

static void differentiate_local_all_reduce(trm_builder *b, const trm_op *op,
                                           const trm_gradient *g) {
  int count = op->inputs.count;
  trm_tensor *total = NULL;
  for (int i = 0; i < count && sums_gradients(op); i++)
    if (g->dy[i]) total = total ? trm_add(b, total, g->dy[i]) : g->dy[i];
  for (int i = 0; i < count; i++)
    if (g->wanted[i] && (total || g->dy[i]))
      g->dx[i] = share(b, op, g->x[i], total ? total : g->dy[i], count);
}

const trm_op_def trm_collective_ops[] = {
    {"ReplicaIndex", 0, 0, NULL, 0, expand_replica_index},
    {"ReplicatedAllReduce", 1, 1, "op groups identical_inputs identical_grad_inputs",
     TRM_OP_EFFECT | TRM_OP_UNCHECKED, expand_all_reduce, differentiate_all_reduce},
    {"ReplicatedAllGather", 1, 1, "groups", TRM_OP_EFFECT | TRM_OP_UNCHECKED, expand_all_gather,
     differentiate_all_gather},
    {"ReplicatedReduceScatter", 1, 1, "op groups", TRM_OP_EFFECT | TRM_OP_UNCHECKED,
     expand_reduce_scatter, differentiate_reduce_scatter},
    {"ReplicatedSlice", 1, 1, "groups", TRM_OP_UNCHECKED, expand_reduce_scatter,
     differentiate_reduce_scatter, LOCAL},
    {"ReplicatedAllToAll", 1, 1, "groups", TRM_OP_EFFECT | TRM_OP_UNCHECKED, expand_all_to_all,
     differentiate_all_to_all},
    {"AllReduce", 1, TRM_VARIADIC, "op identical_inputs identical_grad_inputs", 0,
     expand_local_all_reduce, differentiate_local_all_reduce},
    {0},
};
