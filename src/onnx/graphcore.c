/* The ai.graphcore ops whose names or forms differ from the table's. The others need no rule. */
#include "onnx/import.h"

static void tanh_gelu(trm_node *n) { trm_give_attr(n, (trm_attr)TRM_STRING("approximate", "tanh")); }

const trm_rule trm_graphcore_rules[] = {
    {"Call", .adapt = trm_import_call},
    {"Gelu", .adapt = tanh_gelu},
    {"GeluErf", .rename = "Gelu"},
    {"LSTM", .rename = "PopartLSTM"},
    {"Reshape", .to_inputs = "shape"},
    {"Slice", .to_inputs = "starts ends axes"},
    {0},
};
