//! Reaching other machines with the user's own `ssh`, so that their keys, agent and configuration apply.

pub mod enrolment;
mod login;
mod remote_setup;
mod tunnel;

pub use login::{host_name, login};
pub use remote_setup::{enrol, revoke};
pub use tunnel::{close_tunnel_unless_saved, is_in_use, open_tunnel, open_tunnels, run_watchdog};
