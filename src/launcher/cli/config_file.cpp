#include "launcher/cli/config_file.hpp"

#include <yaml-cpp/emitterstyle.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>
#include <sstream>

#include <boost/algorithm/string/predicate.hpp>

#include "launcher/cli/parse.hpp"
#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using detail::refuse;

constexpr std::size_t kMaxFileSize = 64 * detail::kKiB;
constexpr const char* kController = "controller";

std::string section_of(std::string_view key) { return std::string(key.substr(0, key.find('.'))); }
std::string leaf_of(std::string_view key) { return std::string(key.substr(key.find('.') + 1)); }

/// Stops an endless loop in yaml-cpp: at a comma outside any document, it reads empty documents
/// until memory runs out.
class ProgressCheck : public YAML::EventHandler {
 public:
  static void run(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    ProgressCheck check;
    while (parser.HandleNextDocument(check)) {
    }
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    if (mark.pos == last_start_) throw YAML::ParserException(mark, "a stray comma or sign");
    last_start_ = mark.pos;
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnAlias(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnScalar(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                const std::string& /*value*/) override {}
  void OnSequenceStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/,
                       YAML::anchor_t /*anchor*/, YAML::EmitterStyle::value /*style*/) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {}
  void OnMapEnd() override {}

 private:
  int last_start_ = -1;
};

class Reader {
 public:
  explicit Reader(std::string path) : path_(std::move(path)) {}

  Settings read(const YAML::Node& document) {
    for_each_entry(document, "the file", [&](const YAML::Node& key, const YAML::Node& value) {
      if (key.Scalar() == kController) return check_controller(key, value);
      Words sections{kController};
      for (const EnvFlag& env_flag : env_flags()) {
        if (!env_flag.key.empty()) sections.push_back(section_of(env_flag.key));
      }
      if (std::count(sections.begin(), sections.end(), key.Scalar()) == 0) {
        refuse_key(key, "a section", sections);
      }
      for_each_entry(value, in_quotes(key.Scalar()), [&](const auto& leaf, const auto& setting) {
        read_setting(key.Scalar(), leaf, setting);
      });
    });
    return settings_;
  }

  [[nodiscard]] std::string place(const YAML::Mark& mark) const {
    return fmt::format("{}:{}", path_, std::max(mark.line, 0) + 1);
  }

 private:
  void for_each_entry(const YAML::Node& map, std::string_view subject, const auto& visit) const {
    if (map.IsNull()) return;
    if (!map.IsMap()) {
      refuse("{}: {} must hold lines such as 'key: value', with a space after the colon",
             place(map.Mark()), subject);
    }
    std::set<std::string> seen;
    for (const auto& entry : map) {
      const YAML::Node& key = entry.first;
      if (!key.IsScalar()) refuse("{}: a key must be a word", place(key.Mark()));
      if (!seen.insert(key.Scalar()).second) {
        refuse("{}: {} is given twice", place(key.Mark()), in_quotes(key.Scalar()));
      }
      visit(key, entry.second);
    }
  }

  [[noreturn]] void refuse_key(const YAML::Node& key, std::string_view role,
                               const Words& known) const {
    std::string hint = suggestion(key.Scalar(), known);
    for (const EnvFlag& env_flag : env_flags()) {
      if (hint.empty() && !env_flag.key.empty() && leaf_of(env_flag.key) == key.Scalar()) {
        hint = fmt::format("; indent it under '{}'", section_of(env_flag.key));
      }
    }
    refuse("{}: {} is not {}{}", place(key.Mark()), in_quotes(key.Scalar()), role, hint);
  }

  void check_controller(const YAML::Node& key, const YAML::Node& value) const {
    for (const char* name : {"mpi", "gloo", "js"}) {
      if (value.IsNull() || boost::iequals(value.Scalar(), name)) return;
    }
    refuse("{}: the controller must be mpi or gloo, not {}", place(key.Mark()),
           in_quotes(value.Scalar()));
  }

  void read_setting(const std::string& section, const YAML::Node& key, const YAML::Node& value) {
    Words known;
    for (const EnvFlag& env_flag : env_flags()) {
      if (section_of(env_flag.key) != section) continue;
      if (known.emplace_back(leaf_of(env_flag.key)) != key.Scalar()) continue;
      if (value.IsNull()) return;
      const std::string subject = fmt::format("{}: {}", place(key.Mark()), env_flag.key);
      if (!value.IsScalar()) refuse("{} must be a single value", subject);
      // A YAML block scalar ends with a newline.
      const std::string& text = value.Scalar();
      settings_[std::string(env_flag.variable)] =
          env_flag.value_for(subject, text.substr(0, text.find_last_not_of('\n') + 1));
      return;
    }
    refuse_key(key, fmt::format("a key of '{}'", section), known);
  }

  std::string path_;
  Settings settings_;
};

}  // namespace

Settings read_config_file(const std::string& path) {
  Reader reader(path);
  const std::string text = read_text_file("config file", path, kMaxFileSize);
  try {
    ProgressCheck::run(text);
    std::vector<YAML::Node> documents = YAML::LoadAll(text);
    const auto has_content = [](const YAML::Node& document) { return !document.IsNull(); };
    const auto first = std::find_if(documents.begin(), documents.end(), has_content);
    if (first == documents.end()) return {};
    if (const auto second = std::find_if(first + 1, documents.end(), has_content);
        second != documents.end()) {
      refuse("{}: a second document starts here, and there may be only one",
             reader.place(second->Mark()));
    }
    return reader.read(*first);
  } catch (const YAML::Exception& error) {
    refuse("{}: this is not valid YAML: {}{}", reader.place(error.mark), error.msg,
           text.find("\n\t") == std::string::npos ? "" : "; indent with spaces, and not with tabs");
  }
}

}  // namespace roundel::launcher
