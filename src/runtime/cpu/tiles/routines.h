/* Defines the trm_isa named ISA, for a CPU with REGISTERS vectors of LANES floats. */
#include "runtime/cpu/tiles/codes.h"
#include "runtime/cpu/tiles/doubles.h"
#include "runtime/cpu/tiles/floats.h"
#include "runtime/cpu/tiles/fourier.h"
#include "runtime/cpu/tiles/groups.h"
#include "runtime/cpu/tiles/packing.h"
#include "runtime/cpu/tiles/softmax.h"
#include "runtime/cpu/tiles/thin.h"
#include "runtime/cpu/tiles/transforms.h"

/* An exported library leaves out what its model does not use. */
const trm_isa ISA = {
    .lanes = LANES,
    .panel_unit = REGISTERS == 32 ? 1 : 2,
    .tiles[TRM_SINGLES] = FLOAT_TILES(singles, prefetch_singles),
    .pack[TRM_SINGLES] = pack_singles,
    .pack_widening[TRM_SINGLES] = pack_singles,
#ifndef TRM_WITHOUT_SHORTS
    .tiles[TRM_HALVES] = FLOAT_TILES(halves, prefetch_shorts),
    .tiles[TRM_BFLOATS] = FLOAT_TILES(bfloats, prefetch_shorts),
    .pack[TRM_HALVES] = pack_shorts,
    .pack[TRM_BFLOATS] = pack_shorts,
    .pack_widening[TRM_HALVES] = widen_halves,
    .pack_widening[TRM_BFLOATS] = widen_bfloats,
#endif
#ifndef TRM_WITHOUT_GROUPS
    .grouped = {grouped_rows, NULL, {FOR_ROWS(NAME, grouped)}},
#endif
#ifndef TRM_WITHOUT_THIN
    .thin_by_depth = {dot_singles, dot_halves, dot_bfloats},
    .thin_by_columns = {scale_singles, scale_halves, scale_bfloats},
#endif
#ifndef TRM_WITHOUT_CODES
    .nibbles = {{one_row, NULL, {row_by_nibbles}}, decode_nibbles},
    .bytes = {{one_row, NULL, {row_by_bytes}}, decode_bytes},
#endif
#ifndef TRM_WITHOUT_WINOGRAD
    .winograd = {TRANSFORMS(2), TRANSFORMS(4)},
    .magnitudes = magnitudes,
#endif
#ifndef TRM_WITHOUT_ATTENTION
    .softmax = softmax,
    .softmax_gradient = softmax_gradient,
    .largest = largest,
    .unpack = unpack,
#endif
#ifndef TRM_WITHOUT_FOURIER
    .fourier = fourier,
#endif
#ifndef TRM_WITHOUT_DOUBLES
    .double_tile = double_tile,
    .double_tile_columns = DOUBLE_TILE_COLUMNS,
#endif
};
