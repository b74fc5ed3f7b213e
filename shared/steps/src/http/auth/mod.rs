//! A step's `auth`: fixed credentials, and those that a server issues.

mod authorization;
mod browser_login;
mod cookies;
mod credentials;
mod google;
mod oauth;
mod refresh_store;
mod session;
mod settings;
mod token;
mod token_endpoint;
mod token_source;

pub use self::browser_login::{BrowserLogin, PendingLogin};
pub(crate) use self::credentials::{Auth, Credentials};
pub use self::settings::AuthSettings;
pub(super) use self::token_endpoint::ERROR_KIND;
