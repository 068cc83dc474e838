/* From generated source to a cubin. */
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu.h"

#define NVRTC(call) GPU_CHECK(nvrtcResult, nvrtcGetErrorString, call)

/* Nothing is contracted, so that a value which two kernels compute is the same in both. */
#define OPTIONS \
  "--std=c++20", "--device-as-default-execution-space", "--fmad=false", "--disable-warnings"
#define SPELT(...) #__VA_ARGS__
#define SPELL(...) SPELT(__VA_ARGS__)

const char *gpu_describe_compiler(trm_gpu_facts *facts) {
  int major, minor;
  NVRTC(nvrtcVersion(&major, &minor));
  snprintf(facts->compiler, sizeof facts->compiler, "NVRTC %d.%d sm_%d %s", major, minor,
           facts->architecture, SPELL(OPTIONS));
  return NULL;
}

/* `*out` is the code, or else the log. */
static const char *build(nvrtcProgram program, int architecture, char **out, size_t *out_bytes) {
  char target[48];
  snprintf(target, sizeof target, "--gpu-architecture=sm_%d", architecture);
  const char *options[] = {target, OPTIONS};
  nvrtcResult result = nvrtcCompileProgram(program, sizeof options / sizeof *options, options);
  NVRTC((result ? nvrtcGetProgramLogSize : nvrtcGetCUBINSize)(program, out_bytes));
  *out = malloc(*out_bytes);
  if (!*out) return "out of memory on the host";
  NVRTC((result ? nvrtcGetProgramLog : nvrtcGetCUBIN)(program, *out));
  return result ? gpu_failure("NVRTC did not build the kernels for sm_%d: %s", architecture, *out)
                : NULL;
}

const char *gpu_compile(const char *source, int architecture, char **out_code, size_t *out_bytes) {
  nvrtcProgram program;
  NVRTC(nvrtcCreateProgram(&program, source, "kernels.cu", 0, NULL, NULL));
  const char *failure = build(program, architecture, out_code, out_bytes);
  nvrtcDestroyProgram(&program);
  return failure;
}
