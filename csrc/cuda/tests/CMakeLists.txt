add_library(shoal_emulated STATIC emulated.cpp)
target_include_directories(shoal_emulated PUBLIC ../..)
target_link_libraries(shoal_emulated PRIVATE shoal_objects)
# The kernels read arrays as packs. -O1 halves the time to compile their many instances.
target_compile_options(shoal_emulated PRIVATE -ffp-contract=off -fno-strict-aliasing -O1)

add_executable(emulated_kernel_tests kernel_tests.cpp)
target_link_libraries(emulated_kernel_tests PRIVATE shoal_emulated)

add_library(recording_nccl SHARED recording_nccl.cpp)
target_include_directories(recording_nccl PRIVATE ../..)
add_executable(nccl_tests nccl_tests.cpp)
target_compile_definitions(nccl_tests PRIVATE SHOAL_RECORDING_NCCL="$<TARGET_FILE:recording_nccl>")
target_link_libraries(nccl_tests PRIVATE shoal_emulated recording_nccl)

if(with_cuda)
  foreach(program kernel_tests kernel_benchmark)
    add_executable(${program} ${program}.cpp)
    target_link_libraries(${program} PRIVATE shoal_core)
  endforeach()
endif()
