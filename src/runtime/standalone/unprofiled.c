/* In an exported library this takes the place of profile.c and report.c, since it writes no files.
 */
#include "runtime/profile.h"

void trm_start_profile(trm_session *session) { (void)session; }
void trm_save_unsaved_profile(trm_session *session) { (void)session; }
void trm_plan_rehearsal(trm_session *session) { (void)session; }
void trm_warm_rehearsal(trm_session *session) { (void)session; }
void trm_record_run(trm_session *session) { (void)session; }

void trm_record_launch(trm_profile *profile, int launch, int replica, int64_t start) {
  (void)profile, (void)launch, (void)replica, (void)start;
}
