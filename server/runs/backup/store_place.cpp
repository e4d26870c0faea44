#include "server/runs/backup/place.h"

namespace muond {
namespace {

// python/muond/_stores/backup.py does the work.
class StorePlace final : public BackupPlace {
 public:
  StorePlace(const ModelHelper& helper, std::string url) : helper_(helper), url_(std::move(url)) {}

  v1::BackupResult list(const v1::BackupWork::List& work) override {
    return ask(&v1::BackupWork::mutable_list, work);
  }
  v1::BackupResult put(const v1::BackupWork::PutAll& work) override {
    return ask(&v1::BackupWork::mutable_put, work);
  }
  v1::BackupResult get(const v1::BackupWork::Get& work) override {
    return ask(&v1::BackupWork::mutable_get, work);
  }
  void remove(const v1::BackupWork::Remove& work) override {
    ask(&v1::BackupWork::mutable_remove, work);
  }

 private:
  template <typename Work>
  v1::BackupResult ask(Work* (v1::BackupWork::*field)(), const Work& work) const {
    v1::BackupWork request;
    request.set_url(url_);
    *(request.*field)() = work;
    return helper_.work_on_store(request);
  }

  const ModelHelper& helper_;
  std::string url_;
};

}  // namespace

std::unique_ptr<BackupPlace> open_store(const ModelHelper& helper, std::string url) {
  return std::make_unique<StorePlace>(helper, std::move(url));
}

}  // namespace muond
