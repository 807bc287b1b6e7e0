// Typed reads of JavaScript values, whose errors name the field.
#pragma once

#include <napi.h>

#include <climits>
#include <cmath>
#include <span>
#include <string_view>
#include <unordered_map>

#include "addon/require.h"

namespace octavo {

constexpr double kLargestSafeInteger = 0x1p53 - 1;

inline double readNumber(napi_env env, napi_value value, const char* name) {
  double number;
  require(napi_get_value_double(env, value, &number) == napi_ok, name, " must be a number");
  return number;
}

inline size_t readSize(napi_env env, napi_value value, const char* name, double largest = kLargestSafeInteger) {
  const double number = readNumber(env, value, name);
  require(number >= 0 && number <= largest && number == std::floor(number), name, " must be a whole number from 0 to ",
          static_cast<size_t>(largest), ", not ", number);
  return static_cast<size_t>(number);
}

// Half of an int's range, so that kernels can add two counts or round one up.
inline int readCount(napi_env env, napi_value value, const char* name) {
  return static_cast<int>(readSize(env, value, name, INT_MAX / 2));
}

// The index of the string among `choices`.
inline int readChoice(napi_env env, napi_value value, const char* name, std::span<const char* const> choices) {
  char text[32];
  require(napi_get_value_string_utf8(env, value, text, sizeof text, nullptr) == napi_ok, name, " must be a string");
  for (size_t index = 0; index < choices.size(); ++index) {
    if (std::string_view(text) == choices[index]) return static_cast<int>(index);
  }
  refuse("unknown ", name, " \"", text, "\"");
}

// The memory behind a typed array or DataView, which may be shared.
inline std::span<uint8_t> readBytes(Napi::Value value, const char* name) {
  void* data = nullptr;
  size_t bytes = 0;
  if (value.IsTypedArray()) {
    napi_get_typedarray_info(value.Env(), value, nullptr, nullptr, &data, nullptr, nullptr);
    bytes = value.As<Napi::TypedArray>().ByteLength();
  } else {
    require(napi_get_dataview_info(value.Env(), value, &bytes, &data, nullptr, nullptr) == napi_ok, name,
            " must be a typed array or a DataView");
  }
  return {static_cast<uint8_t*>(data), bytes};
}

inline std::span<int32_t> readWords(Napi::Value value, const char* name) {
  require(value.IsTypedArray() && value.As<Napi::TypedArray>().TypedArrayType() == napi_int32_array, name,
          " must be an Int32Array");
  const auto bytes = readBytes(value, name);
  return {reinterpret_cast<int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t)};
}

// Property names by their literal's address, for the length of one call: making a name costs more than looking it up.
using PropertyNames = std::unordered_map<const char*, napi_value>;

class Fields {
 public:
  Fields(Napi::Value value, const char* name, PropertyNames& names) : object_(value.Env(), value), names_(names) {
    require(value.IsObject(), name, " must be an object");
  }

  Napi::Value operator[](const char* name) const {
    napi_value& key = names_[name];
    if (!key) key = Napi::String::New(object_.Env(), name);
    return object_.Get(key);
  }

  bool has(const char* name) const { return !(*this)[name].IsUndefined(); }
  Fields object(const char* name) const { return {(*this)[name], name, names_}; }
  size_t size(const char* name) const { return readSize(object_.Env(), (*this)[name], name); }
  int count(const char* name) const { return readCount(object_.Env(), (*this)[name], name); }

  int choice(const char* name, std::span<const char* const> choices) const {
    return readChoice(object_.Env(), (*this)[name], name, choices);
  }

  float real(const char* name) const {
    const auto number = static_cast<float>(readNumber(object_.Env(), (*this)[name], name));
    require(std::isfinite(number), name, " must be finite");
    return number;
  }

  bool flag(const char* name) const {
    const Napi::Value value = (*this)[name];
    require(value.IsBoolean(), name, " must be true or false");
    return value.As<Napi::Boolean>();
  }

  std::string optionalText(const char* name) const {
    const Napi::Value value = (*this)[name];
    if (value.IsUndefined()) return {};
    require(value.IsString(), name, " must be a string");
    return value.As<Napi::String>();
  }

 private:
  Napi::Object object_;
  PropertyNames& names_;
};

}  // namespace octavo
