cmake_minimum_required(VERSION 3.18)
project(train_digits LANGUAGES C)

set(EXPORTED "" CACHE PATH "The folder that digits_export.py wrote")
add_subdirectory(${EXPORTED}/step step)
add_subdirectory(${EXPORTED}/classifier classifier)
add_executable(train_digits train_digits.c)
target_link_libraries(train_digits PRIVATE step classifier)
