// Settings, which Python writes, and counters, which it reads.
#include "sim.h"

namespace sim {

extern "C" {
int64_t sim_device_count, sim_memory_cap;
bool sim_lacks_bf16, sim_lacks_float64, sim_lacks_free_memory, sim_lacks_events;
bool sim_saturate, sim_event_hang;
std::atomic<int64_t> sim_operator_calls, sim_float64_operations, sim_synchronizations;
}

} // namespace sim
