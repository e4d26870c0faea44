#include "common/formats/urls.h"

#include <algorithm>

namespace muond {

bool is_url(std::string_view text) {
  const std::size_t end = text.find("://");
  return end != std::string_view::npos && end > 0 &&
         std::ranges::all_of(text.substr(0, end), [](unsigned char c) {
           return std::isalnum(c) != 0 || c == '+' || c == '-' || c == ':';
         });
}

std::string without_file_scheme(const std::string& text) {
  constexpr std::string_view kScheme = "file://";
  return text.starts_with(kScheme) ? text.substr(kScheme.size()) : text;
}

std::optional<std::string> url_problem(std::string_view url) {
  if (url.find("::") < url.find("://") || url.find("://") != url.rfind("://"))
    return "takes one URL, and no chain of them";
  const std::string_view rest = url.substr(url.find("://") + 3);
  const std::string_view host = rest.substr(0, rest.find('/'));
  if (host.empty()) return "has no bucket or host in its URL";
  // A secret may have a slash. Azure and SFTP put a plain name before the @.
  const bool has_at = rest.find('@') != std::string_view::npos;
  const bool has_password = has_at && host.find(':') < host.find('@');
  const bool has_user = host.find('@') != std::string_view::npos;
  const bool has_query = rest.find('?') < rest.rfind('=') && rest.find('=') != std::string::npos;
  if (has_password || has_query || (url.starts_with("http") && has_user)) {
    return "has a password or a query in its URL, which would be stored and shown; give "
           "credentials to the daemon, in its variables or the store's own config";
  }
  return std::nullopt;
}

}  // namespace muond
