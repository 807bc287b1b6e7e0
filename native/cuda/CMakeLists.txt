# Hopper runs the tuned kernels. Ampere's machine code also serves Ada, and its PTX serves later cards.
set(OCTAVO_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "Cards to compile kernels for")
find_package(CUDAToolkit 12.5 REQUIRED)

# CMake knows this flag by itself only from 3.25.2 on.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS *.cu)
add_library(octavo_cuda STATIC ${cuda_sources} ../collectives/nccl_group.cpp)
set_target_properties(octavo_cuda PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES "${OCTAVO_CUDA_ARCHITECTURES}")
target_link_libraries(octavo_cuda PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})

# NCCL is opened at run time, and only for several ranks, so the build needs just its header.
get_filename_component(toolkit_root ${CMAKE_CUDA_COMPILER}/../.. ABSOLUTE)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${toolkit_root}/include ENV NCCL_HOME
          PATH_SUFFIXES include)
if(NCCL_INCLUDE_DIR)
  set_source_files_properties(../collectives/nccl_group.cpp PROPERTIES INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR}
                                                                       COMPILE_DEFINITIONS OCTAVO_NCCL)
else()
  message(WARNING "nccl.h was not found: this build runs one CUDA rank only. Set NCCL_HOME to add NCCL.")
endif()
