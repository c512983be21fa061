//! Runs one client's calls on a driver.
#![allow(unused)]

mod driver;
mod supervisor;

pub use driver::{Driver, LoadError};
pub use supervisor::{Grant, GrantedDevice, Parcel, ParcelKey, Supervisor};

/// Serves one client until it leaves. `cuInit` has been called. An error is one line for the server's log.
pub fn serve(
    driver: &'static Driver,
    link: outboard_link::Link,
    grant: Grant,
    supervisor: Box<dyn Supervisor>,
) -> Result<(), String> {
    Ok(())
}
