cmake_minimum_required(VERSION 3.18)
project(rms_norm_kernels LANGUAGES CXX)

find_package(ferrule CONFIG REQUIRED)
ferrule_add_library(rms_norm rms_norm.cc)
install(TARGETS rms_norm LIBRARY DESTINATION rms_norm_kernels)
