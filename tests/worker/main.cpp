#include <gtest/gtest.h>

#include "muond/mpi.h"
#include "tests/worker/world.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const auto comm = muond::join_mpi_world(std::chrono::seconds(60));
  muond::world = comm.get();
  return RUN_ALL_TESTS();
}
