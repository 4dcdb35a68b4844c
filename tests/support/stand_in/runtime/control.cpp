// How Python reads the figures and changes the settings.
#include "state.h"

namespace {
std::string as_json(const std::map<std::string, long>& values) {
  std::string text;
  for (auto& [name, value] : values)
    text += (text.empty() ? "\"" : ", \"") + name + "\": " + std::to_string(value);
  return "{" + text + "}";
}
}  // namespace

// A JSON list: the figures, the calls, and whether each card has a context.
EXPORT const char* stand_in_figures() {
  std::lock_guard lock(state().mutex);
  auto figures = state().totals;
  figures.insert({{"used", state().used()}, {"peak", state().peak}, {"pinned", state().pinned}});
  std::map<std::string, long> contexts;
  for (int index = 0; index < state().card_count; index++)
    contexts[std::to_string(index)] = state().cards[index].has_context;
  static thread_local std::string text;
  text = "[" + as_json(figures) + ", " + as_json(state().calls) + ", " + as_json(contexts) + "]";
  return text.c_str();
}

EXPORT void stand_in_reset() {
  std::lock_guard lock(state().mutex);
  state().totals.clear();
  state().calls.clear();
  state().peak = state().used();
}

EXPORT bool stand_in_set(const char* name, long value) {
  std::lock_guard lock(state().mutex);
  std::map<std::string, long*> settings = {
      {"capacity", &state().capacity},
      {"pin_limit", &state().pin_limit},
      {"spill", &state().spill},
      {"pins_touch_pages", &state().pins_touch_pages},
      {"skips_downloads", &state().skips_downloads},
      {"link_rate", &state().link_rate},
      {"flop_rate", &state().flop_rate},
      {"real_time", &state().real_time},
  };
  if (!settings.count(name)) return false;
  *settings[name] = value;
  return true;
}
