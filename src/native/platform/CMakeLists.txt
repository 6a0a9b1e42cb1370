# Each system has folders that implement this folder's headers.
if(WIN32)
  file(GLOB sources CONFIGURE_DEPENDS windows/*.cpp no_sharing.cpp)
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  file(GLOB sources CONFIGURE_DEPENDS posix/*.cpp linux/*.cpp)
else()
  file(GLOB sources CONFIGURE_DEPENDS posix/*.cpp no_sharing.cpp)
endif()
find_package(Threads REQUIRED)
target_sources(_kernel PRIVATE ${sources})
target_link_libraries(_kernel PRIVATE Threads::Threads)

# Fused multiply-adds would make returns and draws differ between processors. MSVC makes none unless
# it is asked to. It ignores the hints for other compilers (5030), which cost only speed.
if(MSVC)
  target_compile_options(_kernel PRIVATE /permissive- /utf-8 /wd5030 /wd4146)
  # Without this, a lock crashes where another package has loaded an older msvcp140.dll.
  target_compile_definitions(_kernel PRIVATE _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
  return()
endif()
target_compile_options(_kernel PRIVATE -ffp-contract=off -Wall -Wextra -Wconversion -Wshadow)
# Conditions are joined by & on purpose, where a branch couldn't be predicted.
target_compile_options(_kernel PRIVATE $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-bitwise-instead-of-logical>)
if(RELIVE_WERROR)
  target_compile_options(_kernel PRIVATE -Werror)
endif()
if(RELIVE_SANITIZE)
  target_compile_options(_kernel PRIVATE -fsanitize=${RELIVE_SANITIZE} -fno-sanitize-recover=all
                                         -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  target_link_options(_kernel PRIVATE -fsanitize=${RELIVE_SANITIZE})
  # Instrumented, a function under gnu::flatten takes many minutes to compile.
  target_compile_definitions(_kernel PRIVATE flatten=noinline)
endif()
