/* Making a session: this joins the compiler to the runtime. */
#ifndef TRM_API_SESSION_H
#define TRM_API_SESSION_H

#include "ir/graph.h"
#include "runtime/session.h"

/* trm_session_create, with working memory that others share, unless that is NULL. */
trm_session *trm_compile_session(trm_module *module, const trm_session_options *options,
                                 trm_workspace *workspace);
/* Whether the device that the options name can run a module with symbolic sizes. */
bool trm_device_takes_symbols(const trm_session_options *options);
int trm_threads_for(const trm_session_options *options);

#endif
