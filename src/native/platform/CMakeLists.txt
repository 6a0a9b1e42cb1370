# Each system has a folder that implements this folder's headers.
file(GLOB sources CONFIGURE_DEPENDS posix/*.cpp)
find_package(Threads REQUIRED)
target_sources(_kernel PRIVATE ${sources})
target_link_libraries(_kernel PRIVATE Threads::Threads)

# Fused multiply-adds would make returns and draws differ between processors.
target_compile_options(_kernel PRIVATE -ffp-contract=off -Wall -Wextra -Wconversion -Wshadow)
if(RELIVE_WERROR)
  target_compile_options(_kernel PRIVATE -Werror)
endif()
if(RELIVE_SANITIZE)
  target_compile_options(_kernel PRIVATE -fsanitize=${RELIVE_SANITIZE} -fno-sanitize-recover=all
                                         -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  target_link_options(_kernel PRIVATE -fsanitize=${RELIVE_SANITIZE})
endif()
