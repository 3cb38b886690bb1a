# Builds the CPU kernels, once for each instruction set. With no C++ compiler it builds nothing, and tomlm runs on XLA.
cmake_minimum_required(VERSION 3.18)
project(tomlm LANGUAGES NONE)

include(CheckCXXCompilerFlag)
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Found neither GCC nor Clang, so tomlm will use its slower XLA kernels on a CPU.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SHARED_MODULE_SUFFIX .so)
set(CMAKE_CXX_FLAGS_RELEASE "-O3 -DNDEBUG")
add_compile_options(-Wall -ffp-contract=fast -fno-math-errno -fno-strict-aliasing)
set(src core/kernels/cpu/src)

add_library(common OBJECT ${src}/expert_cache.cc ${src}/handlers.cc ${src}/workers.cc)
target_include_directories(common SYSTEM PRIVATE "${jaxlib}/include")
target_compile_options(common PRIVATE -O2)

# Separate libraries, so that the linker can never hand one build a function compiled for another.
function(add_kernels name)
  add_library(${name} MODULE ${src}/affine.cc ${src}/attention.cc ${src}/linear.cc ${src}/recurrence.cc
              ${src}/rows.cc ${src}/sampler.cc ${src}/selection.cc ${src}/store.cc)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE common Threads::Threads)
  install(TARGETS ${name} DESTINATION tomlm/core/kernels/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  check_cxx_compiler_flag(-mavx512bf16 knows_bfloat16) # GCC 9 does not.
  if(knows_bfloat16)
    target_compile_definitions(common PRIVATE TOMLM_BUILDS_BFLOAT16)
    add_kernels(avx512bf16 ${avx512} -mavx512bf16)
  endif()
endif()
