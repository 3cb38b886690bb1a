// Which builds of the kernels this CPU can run. This file is compiled for the baseline instruction set, so it is safe
// on any CPU. library.py loads it as a library, and CMakeLists.txt runs it as a program.
#include <cstdio>
#include <string_view>

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace {

#if defined(__x86_64__)

bool HasExtensionsFor(std::string_view build) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (build == "avx2") return avx2;
  if (build == "avx512") return avx512;
  if (build == "avx512vnni") return vnni;
#if defined(__clang__) || __GNUC__ >= 10
  // The bfloat16 instruction costs precision, which it repays on AMD. Intel has not been measured.
  if (build == "avx512bf16") return vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#endif
  return false;
}

#elif defined(__aarch64__) && defined(__APPLE__)

bool Has(const char* feature) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(feature, &present, &size, nullptr, 0) == 0 && present;
}

// The bfloat16 instruction costs precision, and Apple's cores have not been shown to repay that.
bool HasExtensionsFor(std::string_view build) {
  if (build == "dotprod") return true;  // Every Mac with an Arm CPU has it.
  return build == "i8mm" && Has("hw.optional.arm.FEAT_I8MM");
}

#elif defined(__aarch64__) && defined(__linux__)

bool HasExtensionsFor(std::string_view build) {
  // HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which older C libraries don't name.
  constexpr unsigned long kDotProduct = 1 << 20, kI8mm = 1 << 13, kBfloat16 = 1 << 14;
  const bool dotprod = getauxval(AT_HWCAP) & kDotProduct;
  const bool i8mm = dotprod && (getauxval(AT_HWCAP2) & kI8mm);
  if (build == "dotprod") return dotprod;
  if (build == "i8mm") return i8mm;
  return build == "i8mmbf16" && i8mm && (getauxval(AT_HWCAP2) & kBfloat16);
}

#else

bool HasExtensionsFor(std::string_view) { return false; }

#endif

}  // namespace

extern "C" __attribute__((visibility("default"))) bool tomlm_can_run(const char* build) {
  return std::string_view(build) == "portable" || HasExtensionsFor(build);
}

// Prints the last of its arguments that this CPU can run.
int main(int count, char** builds) {
  while (--count > 0) {
    if (tomlm_can_run(builds[count])) return std::fputs(builds[count], stdout) == EOF;
  }
  return 1;
}
