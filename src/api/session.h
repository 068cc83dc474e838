/* Making a session: this joins the compiler to the runtime. */
#ifndef TRM_API_SESSION_H
#define TRM_API_SESSION_H

#include "compile/program.h"
#include "runtime/cpu/isa.h"
#include "runtime/session.h"

/* Gives a new session its device and its executable. The last two are NULL but for an export. */
trm_status trm_compile_executable(trm_session *session, trm_module *module,
                                  const trm_target *target, trm_kernel_texts *kernels);
/* trm_session_create, with working memory that others share, unless that is NULL. */
trm_session *trm_compile_session(trm_module *module, const trm_session_options *options,
                                 trm_workspace *workspace);
/* Whether the device that the options name can run a module with symbolic sizes. */
bool trm_device_takes_symbols(const trm_session_options *options);
int trm_threads_for(const trm_session_options *options);

#endif
