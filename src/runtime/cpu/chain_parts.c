/* Dividing a chain into parts. */
#include "runtime/cpu/chain.h"

enum {
  PART_EIGHTHS = 3, /* Of the level 2 cache, for the values of one part. */
  MOST_UNIT_ROWS =
      64,         /* Of the last link, after which the rows of all outputs must end together. */
  HALO_SHARE = 8, /* Threads may do one row in so many twice. */
};

static bool is_empty(trm_interval x) { return x.first >= x.end; }

static trm_interval reach_of(const trm_flow *flow, int64_t first, int64_t end) {
  return trm_view_reach(&flow->view,
                        (trm_interval){first * flow->row_elements, end * flow->row_elements});
}

/* Whether a store's positions rise from each element to the next, but for runs that do not step. */
static bool rises(const trm_view *view) {
  for (int64_t i = view->rank, covered = 1; i--;) {
    if (view->run[i].stride && view->run[i].stride < covered) return false;
    covered += (view->run[i].size - 1) * view->run[i].stride;
  }
  return true;
}

/* The first element of a rising view at or after a position, digit by digit. */
static int64_t first_element_from(const trm_view *view, int64_t position) {
  int64_t units[TRM_MAX_VIEW_RANK], element = 0, rest = TRM_MAX(position - view->offset, 0);
  for (int64_t i = view->rank, unit = 1; i--; unit *= view->run[i].size) units[i] = unit;
  for (int i = 0; i < view->rank; i++) {
    struct trm_run run = view->run[i];
    if (!run.stride) continue;
    if (rest >= run.size * run.stride) return element + run.size * units[i];
    element += rest / run.stride * units[i];
    rest %= run.stride;
  }
  return element + (rest > 0);
}

/* Rows among which are all that store something of `needed`. */
static trm_interval rows_storing(const trm_flow *store, int64_t rows, trm_interval needed) {
  if (!rises(&store->view)) return (trm_interval){0, rows};
  return (trm_interval){
      first_element_from(&store->view, needed.first) / store->row_elements,
      trm_ceil_div(first_element_from(&store->view, needed.end), store->row_elements)};
}

/* Goes from the last link to the first. */
static void trace(const trm_chain *chain, trm_interval rows, const trm_chain_part *last,
                  trm_chain_part *out) {
  *out = (trm_chain_part){0};
  out->rows[chain->link_count - 1] = rows;
  for (int64_t link = chain->link_count, end = chain->flow_count, first = end; link--;
       end = first) {
    while (first && chain->flows[first - 1].link == link) first--;
    trm_interval *own = &out->rows[link];
    for (const trm_flow *flow = chain->flows + first; flow < chain->flows + end; flow++)
      if (flow->is_store && !is_empty(out->windows[flow->value]))
        *own =
            trm_hull(*own, rows_storing(flow, chain->links[link].rows, out->windows[flow->value]));
    if (last) own->first = TRM_MAX(own->first, last->rows[link].end);
    if (last) own->end = TRM_MAX(own->end, own->first);
    for (const trm_flow *flow = chain->flows + first; !is_empty(*own) && flow < chain->flows + end;
         flow++)
      out->windows[flow->value] =
          trm_hull(out->windows[flow->value], reach_of(flow, own->first, own->end));
  }
}

static int64_t rows_of(const trm_chain *chain) { return chain->links[chain->link_count - 1].rows; }

/* Whether all that `next` expects to find made is in the windows of `last`. */
static bool follows(const trm_chain *chain, const trm_chain_part *last,
                    const trm_chain_part *next) {
  for (int i = 0; i < chain->value_count; i++)
    if (chain->values[i].output < 0 && !is_empty(next->windows[i]) &&
        (is_empty(last->windows[i]) || next->windows[i].first < last->windows[i].first))
      return false;
  return true;
}

/* A row can make more than its part reads, such as the other heads' keys. No later part makes that
 * row again, so a window's end may not move back. It is then within the last one, and so fits. */
static void keep_ends(const trm_chain *chain, const trm_chain_part *last, trm_chain_part *next) {
  for (int i = 0; i < chain->value_count; i++)
    if (!is_empty(next->windows[i]))
      next->windows[i].end = TRM_MAX(next->windows[i].end, last->windows[i].end);
}

void trm_find_part(const trm_chain *chain, int64_t part, const trm_chain_part *last,
                   trm_chain_part *out) {
  int64_t first = part * chain->part_rows;
  trm_interval rows = {first, TRM_MIN(first + chain->part_rows, rows_of(chain))};
  trace(chain, rows, last, out);
  if (!last) return;
  if (follows(chain, last, out))
    keep_ends(chain, last, out);
  else
    trace(chain, rows, NULL, out);
}

/* Each row of an output must be made by exactly one part, which alone reads it. With no part before
 * or after, the other must start or end the output. */
static bool meet(const trm_chain *chain, const trm_chain_part *before,
                 const trm_chain_part *after) {
  for (int i = 0; i < chain->value_count; i++) {
    int64_t link = chain->values[i].link;
    if (chain->values[i].output >= 0 &&
        (before ? before->rows[link].end : 0) !=
            (after ? after->rows[link].first : chain->links[link].rows))
      return false;
  }
  return true;
}

/* The fewest rows after which a part can end, or 0. */
static int64_t unit_of(const trm_chain *chain) {
  trm_chain_part before, after;
  for (int64_t unit = 1; unit <= MOST_UNIT_ROWS && 2 * unit <= rows_of(chain); unit++) {
    trace(chain, (trm_interval){0, unit}, NULL, &before);
    trace(chain, (trm_interval){unit, 2 * unit}, NULL, &after);
    if (meet(chain, &before, &after)) return unit;
  }
  return 0;
}

/* Every thread starts with a halo that its neighbour makes too. It is measured between the first
 * two of as many shares, and at least of a few, so that a chain with no locality shows. */
static bool has_small_halos(const trm_chain *chain, int threads) {
  enum { FEWEST_SHARES = 3 };
  int64_t shares = TRM_MAX(threads, FEWEST_SHARES), each = TRM_MAX(rows_of(chain) / shares, 1);
  trm_chain_part first, second;
  trace(chain, (trm_interval){0, each}, NULL, &first);
  trace(chain, (trm_interval){each, 2 * each}, NULL, &second);
  double repeated = 0;
  for (int i = 0; i < chain->link_count; i++)
    repeated +=
        (double)TRM_MAX(first.rows[i].end - second.rows[i].first, 0) / (double)chain->links[i].rows;
  return repeated * (double)((shares - 1) * HALO_SHARE) <= (double)chain->link_count;
}

/* The rows of a part, or 0 if there are too few for the threads. */
static int64_t choose_rows(const trm_chain *chain, int threads, int64_t unit) {
  int64_t rows = rows_of(chain), least = 1, bytes = 0;
  for (int i = 0; i < chain->link_count; i++)
    least = TRM_MAX(least, (int64_t)((double)chain->links[i].least_rows * (double)rows /
                                     (double)chain->links[i].rows));
  for (int i = 0; i < chain->value_count; i++)
    bytes += chain->values[i].is_read * chain->values[i].elements * chain->values[i].element_bytes;
  if (rows / least < threads) return 0;
  int64_t parts = trm_ceil_div(bytes, trm_floats_in_eighths(PART_EIGHTHS) * (int64_t)sizeof(float));
  parts = TRM_MIN(trm_ceil_div(parts, threads), rows / least / threads) * threads;
  return trm_ceil_div(rows, parts * unit) * unit;
}

void trm_divide_chain(trm_chain *chain, int threads, int64_t out_windows[TRM_MOST_CHAIN_VALUES]) {
  int64_t unit = unit_of(chain);
  chain->part_rows =
      unit && has_small_halos(chain, threads) ? choose_rows(chain, threads, unit) : 0;
  chain->parts = chain->part_rows ? trm_ceil_div(rows_of(chain), chain->part_rows) : 0;
  for (int i = 0; i < chain->value_count; i++) out_windows[i] = 0;
  trm_chain_part last, part;
  for (int64_t index = 0; index < chain->parts; index++, last = part) {
    trm_find_part(chain, index, NULL, &part);
    for (int i = 0; i < chain->value_count; i++)
      out_windows[i] = TRM_MAX(out_windows[i], part.windows[i].end - part.windows[i].first);
    if (!meet(chain, index ? &last : NULL, &part) ||
        (index + 1 == chain->parts && !meet(chain, &part, NULL)))
      chain->parts = 0;
  }
  for (int i = 0; !chain->parts && i < chain->value_count; i++)
    out_windows[i] = chain->values[i].elements;
}
