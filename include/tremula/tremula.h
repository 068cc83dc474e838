/* The whole public C API. */
#ifndef TREMULA_TREMULA_H
#define TREMULA_TREMULA_H

#include <tremula/autodiff.h>
#include <tremula/base.h>
#include <tremula/export.h>
#include <tremula/graph.h>
#include <tremula/onnx.h>
#include <tremula/runner.h>
#include <tremula/session.h>
#include <tremula/sizes.h>
#include <tremula/step.h>
#include <tremula/weights.h>

#endif
