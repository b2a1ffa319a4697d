// A stand-in for libnccl that adds up host memory between threads, and records every call.
#pragma once

#include <string>
#include <vector>

std::vector<std::string>& nccl_calls(int rank);
