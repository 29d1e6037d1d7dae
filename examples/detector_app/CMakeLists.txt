cmake_minimum_required(VERSION 3.15)
project(detect CXX)

# Name ncnn's folder with -DCMAKE_PREFIX_PATH=DIR. For Android, add the NDK's toolchain file.
find_package(ncnn REQUIRED)

add_executable(detect main.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_link_libraries(detect PRIVATE ncnn)
