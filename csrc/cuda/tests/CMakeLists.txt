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

add_executable(emulated_path_tests path_tests.cpp)
target_link_libraries(emulated_path_tests PRIVATE shoal_emulated)

# The same in a build without CUDA. The stand-in has the driver's name, so dlopen finds it loaded.
add_library(stand_in_driver SHARED stand_in_driver.cpp)
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY stand_in)
target_include_directories(stand_in_driver PRIVATE ../..)
add_executable(mirrored_path_tests path_tests.cpp ../absent.cpp ../driver.cpp)
target_link_libraries(mirrored_path_tests PRIVATE shoal_objects stand_in_driver)
target_link_options(mirrored_path_tests PRIVATE LINKER:--no-as-needed)

if(with_cuda)
  foreach(program kernel_tests kernel_benchmark)
    add_executable(${program} ${program}.cpp)
    target_link_libraries(${program} PRIVATE shoal_core)
  endforeach()
endif()
