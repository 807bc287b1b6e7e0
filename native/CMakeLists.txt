cmake_minimum_required(VERSION 3.20)
project(octavo LANGUAGES CXX)

set(OCTAVO_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (when nvcc is found), ON or OFF")
set_property(CACHE OCTAVO_CUDA PROPERTY STRINGS AUTO ON OFF)
option(OCTAVO_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(OCTAVO_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-O1;-g1>")
  add_link_options(-fsanitize=address,undefined)
endif()

# npm may hoist these packages above this one, so Node says where they are.
function(find_node_package variable name)
  execute_process(
    COMMAND node -p "path.dirname(require.resolve('${name}'))"
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()
find_node_package(NODE_ADDON_API node-addon-api)
find_node_package(NODE_API_HEADERS node-api-headers)
find_package(Threads REQUIRED)

file(GLOB op_readers CONFIGURE_DEPENDS addon/ops/*.cpp)
add_library(octavo MODULE
  ${op_readers}
  addon/addon.cpp
  addon/check_step.cpp
  addon/checks.cpp
  addon/device.cpp
  addon/read_op.cpp
  addon/views.cpp
  collectives/cpu_group.cpp
  collectives/shared_group.cpp
  collectives/socket_group.cpp
  cpu/backend.cpp
  cpu/memory.cpp
  cpu/thread_pool.cpp)
set_target_properties(octavo PROPERTIES PREFIX "" SUFFIX ".node")
target_include_directories(octavo SYSTEM PRIVATE ${NODE_ADDON_API} ${NODE_API_HEADERS}/include)
target_compile_definitions(octavo PRIVATE NAPI_VERSION=8 NODE_ADDON_API_CPP_EXCEPTIONS NODE_ADDON_API_CPP_EXCEPTIONS_ALL
  NODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS)
target_link_libraries(octavo PRIVATE Threads::Threads)
if(OCTAVO_CUDA)
  find_program(OCTAVO_NVCC NAMES $ENV{CUDACXX} nvcc PATHS /usr/local/cuda/bin)
  if(OCTAVO_NVCC AND NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${OCTAVO_NVCC} CACHE FILEPATH "" FORCE)
  endif()
endif()
if(OCTAVO_CUDA AND CMAKE_CUDA_COMPILER)
  message(STATUS "Octavo: building the CUDA back end with ${CMAKE_CUDA_COMPILER}")
  enable_language(CUDA)
  add_subdirectory(cuda)
  target_link_libraries(octavo PRIVATE octavo_cuda)
elseif(OCTAVO_CUDA AND NOT OCTAVO_CUDA STREQUAL AUTO)
  message(FATAL_ERROR "OCTAVO_CUDA is ON, but nvcc is not in CUDACXX, PATH or /usr/local/cuda/bin")
else()
  if(OCTAVO_CUDA)
    set(reason "nvcc was not found")
  else()
    set(reason "OCTAVO_CUDA was OFF")
  endif()
  message(STATUS "Octavo: building without CUDA: ${reason}")
  target_sources(octavo PRIVATE addon/without_cuda.cpp)
  set_source_files_properties(addon/without_cuda.cpp PROPERTIES COMPILE_DEFINITIONS "OCTAVO_REASON=\"${reason}\"")
endif()

# The CPU kernels are compiled once for each instruction set. The linker keeps the first copy of an inline function
# that it meets, so these libraries come last, from the oldest set to the newest.
file(GLOB_RECURSE cpu_kernels CONFIGURE_DEPENDS cpu/kernels/*.cpp)
function(add_cpu_kernels isa)
  add_library(octavo_${isa} STATIC ${cpu_kernels})
  target_compile_definitions(octavo_${isa} PRIVATE OCTAVO_ISA=${isa} "OCTAVO_ISA_HEADER=\"cpu/isa/${isa}.h\"")
  # A compiler that fused multiplies and adds as it saw fit could round a row differently in different batches.
  target_compile_options(octavo_${isa} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(octavo PRIVATE octavo_${isa})
endfunction()
add_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  add_cpu_kernels(avx2 ${avx2})
  add_cpu_kernels(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi -mavx512bf16)
endif()
