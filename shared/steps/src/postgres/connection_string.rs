//! Reads a connection string as libpq does, in its URL form and its `key=value` form.

use indexmap::IndexMap;
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;

use crate::net;

/// Where Debian and the upstream build put the server's socket.
const DEFAULT_HOSTS: &str = "/var/run/postgresql,/tmp";
/// The environment can tighten the checks on the server, as it does for psql.
const ENVIRONMENT_DEFAULTS: [(&str, &str); 4] = [
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("channel_binding", "PGCHANNELBINDING"),
];

/// The parameters that have not been consumed yet.
#[derive(Debug, Default)]
pub struct Parameters(IndexMap<String, String>);

impl Parameters {
    /// Errors omit values, which may be secrets.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut parameters = Self::default();
        match text.strip_prefix("postgres://").or(text.strip_prefix("postgresql://")) {
            Some(rest) => parameters.read_url(rest)?,
            None => parameters.read_pairs(text)?,
        }
        parameters.0.retain(|_, value| !value.is_empty());
        if parameters.take("requiressl").is_some_and(|value| value == "1") {
            parameters.0.entry("sslmode".into()).or_insert("require".into());
        }
        for (name, variable) in ENVIRONMENT_DEFAULTS {
            if let Some(value) = std::env::var(variable).ok().filter(|value| !value.is_empty()) {
                parameters.0.entry(name.into()).or_insert(value);
            }
        }
        Ok(parameters)
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.shift_remove(name)
    }

    fn read_url(&mut self, text: &str) -> Result<(), String> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = text.split_once('@').filter(|(login, _)| !login.contains('/'));
        let (login, rest) = login.unwrap_or(("", text));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (addresses, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = (addresses.split(','))
            .map(|address| match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                Some((host, rest)) => (host, rest.trim_prefix(':')),
                None => address.split_once(':').unwrap_or((address, "")),
            })
            .unzip();
        let (hosts, ports) = (hosts.join(","), ports.join(","));
        for (name, value) in
            [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)]
        {
            self.0.insert(name.into(), decode(value));
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = match pair.split_once('=').ok_or("a query parameter has no `=`")? {
                ("ssl", "true") => ("sslmode", "require"),
                pair => pair,
            };
            self.0.insert(decode(name), decode(value));
        }
        Ok(())
    }

    fn read_pairs(&mut self, mut text: &str) -> Result<(), String> {
        while !text.trim().is_empty() {
            let (name, rest) = text.split_once('=').ok_or("it is neither a URL nor `key=value` pairs")?;
            let is_quoted = rest.trim_start().starts_with('\'');
            let (mut characters, mut value) = (rest.trim_start().trim_prefix('\'').chars(), String::new());
            loop {
                match characters.next() {
                    Some('\\') => value.extend(characters.next()),
                    Some('\'') if is_quoted => break,
                    None if is_quoted => return Err("a quoted value does not end".into()),
                    Some(character) if is_quoted || !character.is_whitespace() => value.push(character),
                    _ => break,
                }
            }
            self.0.insert(name.trim().to_owned(), value);
            text = characters.as_str();
        }
        Ok(())
    }

    /// Translates the remaining parameters to the driver's. One that demands a check which the driver lacks is refused.
    pub fn into_config(mut self) -> Result<Config, String> {
        let application_name = self.take("fallback_application_name").unwrap_or("paceline".into());
        self.0.entry("application_name".into()).or_insert(application_name);
        let default_hosts = self.0.get("hostaddr").map_or(DEFAULT_HOSTS.into(), String::clone);
        self.0.entry("host".into()).or_insert(default_hosts);
        let mut text = String::new();
        for (name, value) in &self.0 {
            let (name, values) = match (name.as_str(), value.as_str()) {
                // Paceline's text is UTF-8 whatever `client_encoding` says.
                ("client_encoding" | "sslcompression" | "krbsrvname" | "gsslib" | "gssdelegation", _)
                | ("min_protocol_version" | "max_protocol_version" | "sslpassword", _)
                | ("gssencmode", "disable" | "prefer")
                | ("target_session_attrs", "prefer-standby") => continue,
                ("gssencmode" | "require_auth" | "requirepeer" | "sslcrldir" | "service" | "passfile", _) => {
                    return Err(format!("Paceline does not support its `{name}`"));
                }
                ("target_session_attrs", "primary") => ("target_session_attrs", "read-write".to_owned()),
                ("target_session_attrs", "standby") => ("target_session_attrs", "read-only".to_owned()),
                ("keepalives_count", _) => ("keepalives_retries", value.clone()),
                // libpq reads milliseconds, and the driver seconds.
                ("tcp_user_timeout", _) if let Ok(millis) = value.parse::<u64>() => {
                    ("tcp_user_timeout", millis.div_ceil(1000).to_string())
                }
                (name, _) => (name, value.clone()),
            };
            text += &format!(" {name}='{}'", values.replace('\\', "\\\\").replace('\'', "\\'"));
        }
        text.parse().map_err(|error: tokio_postgres::Error| net::get_root_cause(&error))
    }
}

#[cfg(test)]
mod tests {
    use tokio_postgres::config::Host;

    use super::*;

    #[test]
    fn both_forms_give_the_same_configuration() {
        let parse = |text: &str| Parameters::parse(text).unwrap().into_config().unwrap();
        let from_url = parse("postgresql://me:a%20'b&c@[::1]:6432,db/shop?keepalives_count=3&client_encoding=LATIN1");
        let from_pairs = parse(r"host = ::1,db port=6432, user=me password='a \'b&c' dbname=shop keepalives_count=3");
        assert_eq!(from_url, from_pairs);
        assert_eq!(from_url.get_hosts(), [Host::Tcp("::1".into()), Host::Tcp("db".into())]);
        assert_eq!((from_url.get_ports(), from_url.get_password()), (&[6432, 5432][..], Some(&b"a 'b&c"[..])));
    }

    #[test]
    fn a_parameter_inside_a_quoted_value_is_text() {
        let mut parameters = Parameters::parse("password='x sslmode=disable' sslmode = 'verify-full'").unwrap();
        assert_eq!(parameters.take("sslmode").unwrap(), "verify-full");
        assert_eq!(parameters.take("password").unwrap(), "x sslmode=disable");
    }
}
