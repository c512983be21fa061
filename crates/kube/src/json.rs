//! Reading the JSON that kubectl and docker print, in which any field may be missing.

use serde_json::Value;

/// Returns the items of an array, or none if `list` is anything else.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns the text of a string, or an empty one if `value` is anything else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns a Kubernetes object's condition of the type `kind`, if it has this status.
pub fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).find(|found| found["type"] == kind && found["status"] == status)
}

/// Whether a Kubernetes object is being deleted.
pub fn is_being_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}
