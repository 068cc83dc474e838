/* The whole public C API. */
#ifndef TREMULA_TREMULA_H
#define TREMULA_TREMULA_H

#include <tremula/base.h>
#include <tremula/graph.h>
#include <tremula/session.h>

#endif
