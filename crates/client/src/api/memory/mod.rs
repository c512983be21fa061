//! The calls on device memory.

pub mod plain;
pub mod pointers;
pub mod pool_settings;
pub mod stream_ordered;
