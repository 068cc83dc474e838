/* Defines the trm_isa named ISA, for a CPU with REGISTERS vectors of LANES floats. */
#include "runtime/cpu/tiles/codes.h"
#include "runtime/cpu/tiles/floats.h"
#include "runtime/cpu/tiles/packing.h"
#include "runtime/cpu/tiles/softmax.h"
#include "runtime/cpu/tiles/thin.h"
#include "runtime/cpu/tiles/transforms.h"

const trm_isa ISA = {
    .lanes = LANES,
    .panel_unit = REGISTERS == 32 ? 1 : 2,

    .tiles = {FLOAT_TILES(singles, prefetch_singles), FLOAT_TILES(halves, prefetch_shorts),
              FLOAT_TILES(bfloats, prefetch_shorts)},
    .pack = {pack_singles, pack_shorts, pack_shorts},
    .pack_widening = {pack_singles, widen_halves, widen_bfloats},
    .thin_by_depth = {dot_singles, dot_halves, dot_bfloats},
    .thin_by_columns = {scale_singles, scale_halves, scale_bfloats},
    .nibbles = {{one_row, NULL, {row_by_nibbles}}, decode_nibbles},
    .bytes = {{one_row, NULL, {row_by_bytes}}, decode_bytes},
    .winograd = {TRANSFORMS(2), TRANSFORMS(4)},
    .magnitudes = magnitudes,
    .softmax = softmax,
    .softmax_gradient = softmax_gradient,
    .largest = largest,
    .unpack = unpack};
