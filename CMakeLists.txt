# Builds the CPU kernels: one library for each instruction set that is asked for.
# With no C++ compiler it builds nothing, and tomlm runs on XLA.
cmake_minimum_required(VERSION 3.18)
project(tomlm LANGUAGES NONE)

set(TOMLM_BUILDS all CACHE STRING "all, native (the fastest that this CPU runs), or names with commas between them")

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
set(src ${PROJECT_SOURCE_DIR}/core/kernels/cpu/src)

# The builds that this compiler can make, from the slowest to the fastest. probe.cc says which CPUs run each.
set(known portable)
macro(declare_build name)
  set(${name}_flags ${ARGN})
  list(GET ${name}_flags -1 newest_flag)
  check_cxx_compiler_flag(${newest_flag} compiles_${name})
  if(compiles_${name})
    list(APPEND known ${name})
  endif()
endmacro()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  declare_build(avx2 -mavx2 -mfma -mf16c)
  declare_build(avx512 ${avx2_flags} -mavx512bw -mavx512dq -mavx512vl)
  declare_build(avx512vnni ${avx512_flags} -mavx512vnni)
  declare_build(avx512bf16 ${avx512vnni_flags} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(portable_flags -march=armv8-a) # On a Mac, the default has the dot product.
  declare_build(dotprod -march=armv8.2-a+dotprod)
  declare_build(i8mm -march=armv8.2-a+dotprod+i8mm)
  declare_build(i8mmbf16 -march=armv8.2-a+dotprod+i8mm+bf16)
endif()

if(TOMLM_BUILDS STREQUAL "all")
  set(builds ${known})
elseif(TOMLM_BUILDS STREQUAL "native")
  try_run(probe_status probe_compiled ${PROJECT_BINARY_DIR} ${src}/probe.cc RUN_OUTPUT_VARIABLE builds ARGS ${known})
  if(NOT probe_status EQUAL 0)
    message(FATAL_ERROR "Could not ask this CPU which kernels it runs. Set TOMLM_BUILDS=all.")
  endif()
else()
  string(REPLACE "," ";" builds "${TOMLM_BUILDS}")
endif()
message(STATUS "CPU kernels: ${builds}")

add_library(probe MODULE ${src}/probe.cc)
install(TARGETS probe DESTINATION tomlm/core/kernels/cpu)

add_library(common OBJECT ${src}/expert_cache.cc ${src}/handlers.cc ${src}/workers.cc)
target_include_directories(common SYSTEM PRIVATE "${jaxlib}/include")
target_compile_options(common PRIVATE $<$<CONFIG:Release>:-O2>)

# Every other source file is compiled for each build.
file(GLOB kernels CONFIGURE_DEPENDS ${src}/*.cc)
list(FILTER kernels EXCLUDE REGEX "/(expert_cache|handlers|probe|workers)\\.cc$")

# Separate libraries, so that the linker can never hand one build a function compiled for another.
foreach(name IN LISTS builds)
  if(NOT name IN_LIST known)
    list(JOIN known ", " choices)
    message(FATAL_ERROR "TOMLM_BUILDS names '${name}', which can't be built here. Use all, native, or some of: ${choices}.")
  endif()
  add_library(${name} MODULE ${kernels})
  target_compile_options(${name} PRIVATE ${${name}_flags})
  target_link_libraries(${name} PRIVATE common Threads::Threads)
  install(TARGETS ${name} DESTINATION tomlm/core/kernels/cpu)
endforeach()
