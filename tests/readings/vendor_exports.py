"""Templates that render a synthetic home's known energy flows in the formats of portals, loggers and inverters."""

# ruff: noqa: E501
# Long lines keep each template's header and row unbroken.

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

DAY_COUNT = 3


@dataclass(frozen=True)
class IntervalEnergy:
    """One interval of one flow. The format spec is a unit, prefixed by `-` to negate or `,` for a decimal comma."""

    kwh: float
    cumulative_kwh: float
    daily_kwh: float
    hours: float

    def __format__(self, spec):
        value = {
            "kwh": self.kwh,
            "wh": self.kwh * 1000,
            "kw": self.kwh / self.hours,
            "w": self.kwh * 1000 / self.hours,
            "mw": self.kwh / 1000 / self.hours,
            "total": 4321.5 + self.cumulative_kwh,
            "total_wh": 1000 * (4321.5 + self.cumulative_kwh),
            "today": self.daily_kwh,
        }[spec.strip("-,")]
        text = f"{-value if '-' in spec else value:.7f}".rstrip("0").rstrip(".")
        return text.replace(".", ",") if "," in spec else text


class SyntheticHome:
    """The energy flows of a home with PV, in whole watt-hours, over three days centered on the local `middle_date`."""

    def __init__(self, middle_date, timezone, step_minutes):
        self.zone, self.step = ZoneInfo(timezone), timedelta(minutes=step_minutes)
        self.step_hours = step_minutes / 60
        first_midnight = datetime.fromisoformat(middle_date).replace(tzinfo=self.zone) - timedelta(days=1)
        start, end = first_midnight.astimezone(UTC), (first_midnight + timedelta(days=DAY_COUNT)).astimezone(UTC)
        count = (end - start) // self.step
        self.interval_starts = [start + index * self.step for index in range(count)]
        local_starts = [start_utc.astimezone(self.zone) for start_utc in self.interval_starts]
        local_hours = np.array([local.hour + local.minute / 60 for local in local_starts])
        is_day_tariff = (local_hours >= 7) & (local_hours < 22)
        rng = np.random.default_rng(step_minutes)
        clear_sky = np.maximum(np.cos((local_hours + self.step_hours / 2 - 12.5) * np.pi / 12) - 0.1, 0)
        load_kwh = np.round(rng.uniform(0.2, 1.5, count) * self.step_hours, 3)
        pv_kwh = np.round(4 * clear_sky * rng.uniform(0.6, 1, count) * self.step_hours, 3)
        import_kwh, export_kwh = np.maximum(load_kwh - pv_kwh, 0), np.maximum(pv_kwh - load_kwh, 0)
        self.energy_kwh = {
            "load": load_kwh,
            "pv": pv_kwh,
            "import": import_kwh,
            "export": export_kwh,
            "net": load_kwh - pv_kwh,
            "self_consumption": np.minimum(load_kwh, pv_kwh),
            "import_day": import_kwh * is_day_tariff,
            "import_night": import_kwh * ~is_day_tariff,
            "export_day": export_kwh * is_day_tariff,
            "export_night": export_kwh * ~is_day_tariff,
            "load_50pct": load_kwh / 2,
            "load_30pct": load_kwh * 0.3,
            "load_40pct": load_kwh * 0.4,
            "pv_50pct": pv_kwh / 2,
            "gas": np.round(rng.uniform(0, 0.2, count), 3),
        }

    def iter_row_fields(self, extra_row_count=0):
        """Yield the template fields of each interval. A cumulative counter needs one extra row for its final value."""
        slots_by_date, cumulative_kwh, daily_kwh = Counter(), Counter(), Counter()
        for index in range(len(self.interval_starts) + extra_row_count):
            start_utc = self.interval_starts[0] + index * self.step
            end_utc = start_utc + self.step
            start, end = start_utc.astimezone(self.zone), end_utc.astimezone(self.zone)
            slots_by_date[start.date()] += 1
            slot = slots_by_date[start.date()]
            fields = {
                "index": index,
                "slot": slot,
                "start": start,
                "end": end,
                "start_utc": start_utc,
                "end_utc": end_utc,
                "start_iso": start.isoformat(),
                "end_iso": end.isoformat(),
                "start_unix": int(start_utc.timestamp()),
                "last_minute": (end_utc - timedelta(minutes=1)).astimezone(self.zone),
                "end_24h": f"{end:%H:%M}".replace("00:00", "24:00"),
                "is_day_tariff": 7 <= start.hour < 22,
            }
            for flow, values_kwh in self.energy_kwh.items():
                kwh = float(values_kwh[index % len(values_kwh)])
                fields[flow] = IntervalEnergy(kwh, cumulative_kwh[flow], daily_kwh[flow], self.step_hours)
                cumulative_kwh[flow] += kwh
                daily_kwh[flow] = kwh + daily_kwh[flow] * (slot > 1)
            yield fields


@cache
def get_shared_home(middle_date, timezone, step_minutes):
    """Return a `SyntheticHome` whose rows are computed once for all templates. Callers must not modify it."""
    home = SyntheticHome(middle_date, timezone, step_minutes)
    rows = list(home.iter_row_fields(extra_row_count=1))
    home.iter_row_fields = lambda extra_row_count=0: rows[: len(rows) - 1 + extra_row_count]
    return home


@dataclass(frozen=True)
class ExportTemplate:
    header: str
    row: str
    """A format string over the fields of `SyntheticHome.iter_row_fields`, or a function of those fields."""
    expected_flow: str = "net"
    step_minutes: int = 15
    timezone: str = "Europe/Brussels"
    options: dict = field(default_factory=dict)
    footer: str = ""
    newest_first: bool = False
    row_separator: str = "\n"

    def render(self, home):
        is_counter = isinstance(self.row, str) and "total" in self.row and "today" not in self.row
        rows = home.iter_row_fields(extra_row_count=int(is_counter))
        lines = [self.row.format(**fields) if isinstance(self.row, str) else self.row(fields) for fields in rows]
        return f"{self.header}\n{self.row_separator.join(lines[:: -1 if self.newest_first else 1])}\n{self.footer}"


@dataclass(frozen=True)
class DayPerRowTemplate:
    """A format with one row per day: `row_prefix`, followed by one `cell` per interval."""

    header: str
    row_prefix: str
    cell: str
    expected_flow: str = "load"
    step_minutes: int = 30
    timezone: str = "Europe/London"
    options: dict = field(default_factory=dict)

    def render(self, home):
        lines = []
        for fields in home.iter_row_fields():
            lines += [self.row_prefix.format(**fields)] * (fields["slot"] == 1)
            lines[-1] += self.cell.format(**fields)
        return "\n".join([self.header, *lines, ""])


def _format_slot_headers(step_minutes, pattern, offset_steps=0):
    step = timedelta(minutes=step_minutes)
    starts = [datetime(2000, 1, 1) + (offset_steps + index) * step for index in range(1440 // step_minutes)]
    return "".join(pattern.format(start=start, end=start + step, slot=slot) for slot, start in enumerate(starts, 1))


def _format_fluvius_rows(fields):
    prefix = '{start:%d-%m-%Y;%H:%M:%S};{end:%d-%m-%Y;%H:%M:%S};="541448800000000001";1SAG1100000001;Digitale meter'
    tariff = "Dag" if fields["is_day_tariff"] else "Nacht"
    return f"{prefix};Afname {tariff};{{import:,kwh}};kWh;Uitgelezen;\n{prefix};Injectie {tariff};{{export:,kwh}};kWh;Geschat;".format(
        **fields
    )


def _build_two_row_template(prefix, first_suffix, second_suffix):
    return f"{prefix}{first_suffix}\n{prefix}{second_suffix}"


NEW_YORK, LOS_ANGELES, LONDON, MADRID, SYDNEY = (
    "America/New_York",
    "America/Los_Angeles",
    "Europe/London",
    "Europe/Madrid",
    "Australia/Sydney",
)
KWH_OPTIONS, PV_OPTIONS = {"unit": "kWh"}, {"kind": "pv"}
DMY_FORMAT, MDY_FORMAT = "{start:%d/%m/%Y %H:%M}", "{start:%m/%d/%Y %H:%M}"
ISO_FORMAT, DOTTED_DMY_FORMAT = "{start:%Y-%m-%d %H:%M:%S}", "{start:%d.%m.%Y %H:%M}"

PORTAL_EXPORTS = {
    "fluvius_nl": ExportTemplate(
        "Van (datum);Van (tijdstip);Tot (datum);Tot (tijdstip);EAN-code;Meter;Metertype;Register;Volume;Eenheid;"
        "Validatiestatus;Omschrijving",
        _format_fluvius_rows,
    ),
    "pge": ExportTemplate(
        'Name,A CUSTOMER\nAddress,"1 MAIN ST, OAKLAND CA 94610"\nAccount Number,1234567890\nService,Service 1\n\n'
        "TYPE,DATE,START TIME,END TIME,USAGE,UNITS,COST,NOTES",
        "Electric usage,{start:%Y-%m-%d,%H:%M},{last_minute:%H:%M},{load:kwh},kWh,$0.12,", "load", 60, LOS_ANGELES,
    ),
    "pge_solar": ExportTemplate(
        "Name,A CUSTOMER\n\nTYPE,DATE,START TIME,END TIME,IMPORT (kWh),EXPORT (kWh),COST,NOTES",
        "Electric usage,{start:%Y-%m-%d,%H:%M},{last_minute:%H:%M},{import:kwh},{export:kwh},-$0.12,* This data was estimated", timezone=LOS_ANGELES,
    ),
    "sdge": ExportTemplate(
        "Name,A\nMeter Number,0512\nReading Start,1/1/2024 00:00\nReading End,2/1/2024 23:45\nTotal Duration,32 Days\n"
        "Total Usage,512.3\nUOM,kWh\nMeter Number,Date,Start Time,Duration,Consumption,Generation,Net",
        '"0512","{start.month}/{start.day}/{start.year}","{start:%I:%M %p}","15","{import:kwh}","{export:kwh}","{net:kwh}"', timezone=LOS_ANGELES,
    ),
    "sce": ExportTemplate(
        'Energy Usage Information\n"For location: 1 MAIN ST"\n\nDetailed Usage\n'
        "Energy consumption time period,Usage(Real energy in kilowatt-hours),Reading quality",
        '"{start:%Y-%m-%d %H:%M:%S} to {end:%Y-%m-%d %H:%M:%S}","{load:kwh}",""', "load", 60, LOS_ANGELES,
    ),
    "smart_meter_texas": ExportTemplate(
        "ESIID,USAGE_DATE,REVISION_DATE,USAGE_START_TIME,USAGE_END_TIME,USAGE_KWH,ESTIMATED_ACTUAL,"
        "CONSUMPTION_SURPLUSGENERATION",
        _build_two_row_template("'10443720000000001,{start:%m/%d/%Y},{end:%m/%d/%Y} 07:40:29, {start:%H:%M}, {end:%H:%M},", "{import:kwh},A,Consumption", "{export:kwh},A,Surplus Generation"),
        timezone="America/Chicago",
    ),
    "smarthub": ExportTemplate("Date/Time,kWh,Temperature (F)", "{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M},{load:kwh},54", "load", 60, NEW_YORK),
    "hour_ending": ExportTemplate("Date,Hour Ending,Load (MW)", "{start:%m/%d/%Y},{slot},{load:mw}", "load", 60, NEW_YORK),
    "bc_hydro": ExportTemplate(
        "Account Holder,Account Number,Interval Start Date/Time,Net Consumption (kWh),Inflow (kWh),Outflow (kWh),"
        "Demand (kW),Power Factor (%),Estimated Usage,Service Address,City",
        "A B,'000012,{start:%Y-%m-%d %H:%M},{net:kwh},{import:kwh},{export:kwh},N/A,N/A,,1 MAIN ST,VICTORIA", "net", 60, LOS_ANGELES,
    ),
    "octopus": ExportTemplate(
        "Consumption (kwh), Estimated Cost Inc. Tax (p), Standing Charge Inc. Tax (p), Start, End",
        "{load:kwh}, 3.21, 1.02, {start_iso}, {end_iso}", "load", 30, LONDON,
    ),
    "n3rgy": ExportTemplate("timestamp (UTC),energyConsumption (kWh)", "{end_utc:%Y-%m-%d %H:%M},{load:kwh}", "load", 30, LONDON),
    "settlement": ExportTemplate("MPAN,Settlement Date,Settlement Period,kWh", "1200000000001,{start:%d/%m/%Y},{slot},{load:kwh}", "load", 30, LONDON),
    "esb": ExportTemplate(
        "MPRN,Meter Serial Number,Read Value,Read Type,Read Date and End Time",
        _build_two_row_template("10000000001,000000000031774820,", "{import:kw},Active Import Interval (kW),{end:%d-%m-%Y %H:%M}", "{export:kw},Active Export Interval (kW),{end:%d-%m-%Y %H:%M}"),
        step_minutes=30, timezone="Europe/Dublin", newest_first=True,
    ),
    "enedis": ExportTemplate(
        "Identifiant PRM;Type de donnees;Date de debut;Date de fin;Grandeur physique;Grandeur metier;Etape metier;"
        "Unite;Pas en minutes\n01234567890123;Courbe de charge;01/01/2024;01/12/2024;Energie active;Consommation;"
        "Comptage Brut;W;\nHorodate;Valeur",
        "{end_iso};{load:w}", "load", 30,
    ),
    "enedis_long": ExportTemplate(
        "Identifiant PRM;Date de début;Date de fin;Grandeur physique;Grandeur métier;Etape métier;Unité;Horodate;"
        "Valeur;Nature;Pas",
        "01234567890123;2024-01-01 00:00:00;2024-12-01 00:00:00;PA;CONS;BRUT;W;{end:%Y-%m-%d %H:%M:%S};{load:w};B;PT30M", "load", 30,
    ),
    "french": ExportTemplate("Début;Fin;Valeur (en kW)", "{start:%d/%m/%Y %H:%M:%S};{end:%d/%m/%Y %H:%M:%S};{load:,kw}", "load", 30),
    "french_tariffs": ExportTemplate(
        "Date;Heure;Heures pleines (kWh);Heures creuses (kWh);Coût (€)", "{start:%d/%m/%Y;%Hh%M};{import_day:,kwh};{import_night:,kwh};0,04", "import", 30
    ),
    "datadis": ExportTemplate(
        "cups;fecha;hora;consumo_kWh;metodoObtencion;energiaVertida_kWh", 'ES0021000000000001AA;{start:%Y/%m/%d};{slot:02}:00;"{import:,kwh}";Real;"{export:,kwh}"', "net", 60, MADRID
    ),
    "edistribucion": ExportTemplate(
        "CUPS;Fecha;Hora;AE_kWh;AS_KWh;AE_AUTOCONS_kWh;REAL/ESTIMADO", "ES0031400000000000TF0F;{start:%d/%m/%Y};{slot};{import:,kwh};{export:,kwh};0,000;R", "net", 60, MADRID
    ),
    "i_de": ExportTemplate(
        "CUPS;FECHA-HORA;INV / VER;PERIODO TARIFARIO;CONSUMO Wh;GENERACION Wh;",
        lambda fields: "ES0021000000000001AA;{end:%Y/%m/%d %H:%M};{0};{1};{import:wh};{export:wh};".format(int(bool(fields["end"].dst())), "Punta" if fields["is_day_tariff"] else "Valle", **fields),
        "net", 60, MADRID,
    ),
    "e_redes": ExportTemplate(
        "Dados Gerais\nCPE;PT0002000000000001AB\nIntervalo:;15 min\n\nContador;Data;Hora;Consumo registado, Ativa (kW);"
        "Injeção registada, Ativa (kW);Estado",
        "000123456;{end:%Y/%m/%d;%H:%M};{import:,kw};{export:,kw};Real", timezone="Europe/Lisbon",
    ),
    "netz_noe": ExportTemplate("Messzeitpunkt;Gemessener Verbrauch (kWh);Ersatzwert;", "{end:%d.%m.%Y %H:%M};{load:,kwh};;", "load"),
    "wiener_netze": ExportTemplate("Datum;Zeit von;Zeit bis;AT0010000000000000001000001234567 - Verbrauch [kWh];;", "{start:%d.%m.%Y;%H:%M:%S};{end:%H:%M:%S};{load:,kwh};;", "load"),
    "linz_netz": ExportTemplate("Datum von;Datum bis;Energiemenge in kWh;Ersatzwert", DOTTED_DMY_FORMAT + ";{end:%d.%m.%Y %H:%M};{load:,kwh};", "load"),
    "netz_ooe": ExportTemplate('"Datum";"kWh";"kW";"Status"', '"' + DOTTED_DMY_FORMAT + '";{load:,kwh};{load:,kw};"VALID"', "load"),
    "lastgang": ExportTemplate(
        "Lastgang\nZählpunkt:;DE0001234567890000000000000000001\n\nDatum;Uhrzeit;Wirkleistung Bezug [kW];Status;"
        "Blindleistung [kvar];Status",
        "{start:%d.%m.%Y};{end_24h};{load:,kw};W;{gas:,kw};W", "load",
    ),
    "obis_rows": ExportTemplate(
        "Zeitstempel;OBIS;Wert;Einheit", _build_two_row_template(DOTTED_DMY_FORMAT, ";1-1:1.29.0;{import:,kwh};kWh", ";1-1:2.29.0;{export:,kwh};kWh")
    ),
    "obis_counters": ExportTemplate("Zeit;1.8.0 [kWh];2.8.0 [kWh]", DOTTED_DMY_FORMAT + ";{import:,total};{export:,total}"),
    "swiss": ExportTemplate("Zeitraum;HT [kWh];NT [kWh]", lambda fields: "{start:%d.%m.%Y %H:%M};{0};{1}".format(*(f"{fields['load']:kwh}", "")[:: 1 if fields["is_day_tariff"] else -1], **fields), "load"),
    "dutch": ExportTemplate(
        "datum_tijd,levering_normaal,levering_laag,teruglevering_normaal,teruglevering_laag,buitentemperatuur",
        '{start:%d-%m-%Y %H:%M:%S %z},"{import_day:,kwh}","{import_night:,kwh}","{export_day:,kwh}","{export_night:,kwh}","7,5"', options=KWH_OPTIONS,
    ),
    "dutch_counters": ExportTemplate(
        "Datum;Meterstand hoogtarief (El 2);Meterstand laagtarief (El 1);Meterstand teruglevering hoogtarief (El 4);"
        "Meterstand teruglevering laagtarief (El 3);Meterstand gas",
        "{start:%d-%m-%Y %H:%M};{import_day:,total};{import_night:,total};{export_day:,total};{export_night:,total};{gas:,total}", step_minutes=60, options=KWH_OPTIONS,
    ),
    "dutch_by_direction": ExportTemplate(
        "Type;Richting;Van;Tot;Piek;Verbruik (kWh)",
        _build_two_row_template("Elektriciteit;", "Levering;{start_iso};{end_iso};false;{import:kwh}", "Teruglevering;{start_iso};{end_iso};false;{export:kwh}")
        + "\nGas;Levering;{start_iso};{end_iso};false;{gas:kwh}", step_minutes=60,
    ),
    "italian": ExportTemplate("POD;Data;Ora;Energia attiva prelevata (kWh);Energia attiva immessa (kWh);Energia reattiva (kvarh);Fascia", "IT001E00000001;{start:%d/%m/%Y;%H.%M};{import:,kwh};{export:,kwh};{gas:,kwh};F1"),
    "eloverblik": ExportTemplate("Målepunkt id;Fra dato;Til dato;Mængde;Måleenhed;Kvalitet;Type", "571313100000000001;{start:%d-%m-%Y %H:%M:%S};{end:%d-%m-%Y %H:%M:%S};{load:,kwh};KWH;Målt;Tidsserier", "load", 60),
    "elhub": ExportTemplate("Fra;Til;KWH 60 Forbruk;Kvalitet", DOTTED_DMY_FORMAT + ";{end:%d.%m.%Y %H:%M};{load:,kwh};Avlest", "load", 60),
    "fingrid": ExportTemplate(
        "Mittauspisteen tunnus;Tuotteen tyyppi;Resoluutio;Yksikkötyyppi;Lukeman tyyppi;Alkuaika;Määrä;Laatu",
        "643000000000000001;8716867000030;PT15M;kWh;BN01;{start_utc:%Y-%m-%dT%H:%M:%SZ};{load:,kwh};OK", "load",
    ),
    "agl": ExportTemplate(
        "AccountNumber,NMI,DeviceNumber,DeviceType,RegisterCode,RateTypeDescription,StartDate,EndDate,ProfileReadValue,"
        "RegisterReadValue,QualityFlag",
        _build_two_row_template("7000000001,41030000001,700001,COMMS4D,", "12345#E1,Generalusage,{start:%d/%m/%Y %I:%M:%S %p},{last_minute:%d/%m/%Y %I:%M:59 %p},{import:kwh},0,A", "12345#B1,Solar,{start:%d/%m/%Y %I:%M:%S %p},{last_minute:%d/%m/%Y %I:%M:59 %p},{export:kwh},0,A"),
        step_minutes=30, timezone=SYDNEY, options=KWH_OPTIONS,
    ),
    "origin": ExportTemplate("Usage Type,Amount Used,From (date/time),To (date/time)", _build_two_row_template("", "Consumption,{import:kwh},{start_iso},{end_iso}", "Feed In,{export:kwh},{start_iso},{end_iso}"), step_minutes=30, timezone=SYDNEY, options=KWH_OPTIONS),
    "entsoe": ExportTemplate(
        '"Time (CET/CEST)","Day-ahead Total Load Forecast [MW] - BZN|BE","Actual Total Load [MW] - BZN|BE"',
        '"' + DOTTED_DMY_FORMAT + ' - {end:%d.%m.%Y %H:%M}","{gas:mw}","{load:mw}"', "load",
    ),
    "clock_ranges": ExportTemplate("Datum;Zeitraum;Verbrauch (kWh)", "{start:%d.%m.%Y;%H:%M} - {end:%H:%M};{load:,kwh}", "load", footer="Summe;;123,4\n"),
    "month_names": ExportTemplate("Date;Consommation (kWh)", lambda fields: "{start.day} {0} {start:%Y %H:%M};{load:,kwh}".format({3: "mars", 4: "avril", 6: "juin", 10: "oct."}[fields["start"].month], **fields), "load", 60),
    "ameren": ExportTemplate(
        "Name,A B\nAccount,1\n\nStart Interval Date/Time,End Interval Date/Time,Interval,Usage,Unit",
        "{start.month}/{start.day}/{start.year} {start.hour}:{start:%M},{end.month}/{end.day}/{end.year} {end.hour}:{end:%M},60min,{load:kwh},kWh", "load", 60, NEW_YORK,
    ),
    "opower_net": ExportTemplate(
        "Name,Address,Account Number,Service,Type,Date,Start Time,End Time,Net,Units,Costs,Weather,Delivered,Received",
        "A B,1 Water St,123,Electric,Electric usage,{start:%Y-%m-%d},{start:%I:%M %p},{end:%I:%M %p},{net:kwh},kWh,$0.1,54,{import:kwh},{export:kwh}", timezone=NEW_YORK,
    ),
    "ontario": ExportTemplate(
        "Reading Date,Hour,Off-Peak (kWh),Mid-Peak (kWh),On-Peak (kWh),Cost ($)", "{start:%b %d %Y},{start:%I %p},{load_30pct:kwh},{load_30pct:kwh},{load_40pct:kwh},0.1", "load", 60, NEW_YORK
    ),
    "weekday_first": ExportTemplate("Date & Time,Usage (kWh)", '"{start:%A, %B %d, %Y %I:%M %p}",{load:kwh}', "load", 60, NEW_YORK),
    "eiep13": ExportTemplate(
        "ICP,Meter Serial,Energy flow direction,Register content code,Read period start date,Read period end date,Read status,Active energy kWh",
        _build_two_row_template("0000000001AB123,2100001,", "Consumption,UN,{start:%d/%m/%Y %H:%M}:01,{end:%d/%m/%Y %H:%M}:00,RD,{import:kwh}", "Generation,EG,{start:%d/%m/%Y %H:%M}:01,{end:%d/%m/%Y %H:%M}:00,RD,{export:kwh}"),
        step_minutes=30, timezone=SYDNEY,
    ),
    "controlled_load": ExportTemplate(
        "Start,Channel,kWh", "{start_iso},Import,{load_50pct:kwh}\n{start_iso},Controlled load,{load_50pct:kwh}\n{start_iso},Export,{pv:kwh}", step_minutes=30, timezone=SYDNEY
    ),
    "slimmemeter": ExportTemplate(
        "Aansluiting;871687100000000001\n\nTijdstip;levering normaal [kWh];levering laag [kWh];levering totaal [kWh];"
        "teruglevering normaal [kWh];teruglevering laag [kWh];teruglevering totaal [kWh];Buitentemperatuur",
        "{start:%d-%m-%y %H:%M};{import_day:,kwh};{import_night:,kwh};{import:,kwh};{export_day:,kwh};{export_night:,kwh};{export:,kwh};7,1",
    ),
    "eneco": ExportTemplate(
        "Datum;Meterstand hoogtarief (El 2);Verbruik hoogtarief (kWh);Verbruik laagtarief (kWh);Teruglevering (kWh);Totale kosten (€)",
        "{start:%d-%m-%Y %H:%M};{import_day:today};{import_day:,kwh};{import_night:,kwh};{export:,kwh};0,12", step_minutes=60,
    ),
    "ores": ExportTemplate("EAN;Date de début;Heure de début;Registre;Volume;Unité", _build_two_row_template("541449000000000001;{start:%d/%m/%Y;%H:%M};", "Prélèvement heures pleines;{import:,kwh};kWh", "Injection heures pleines;{export:,kwh};kWh")),
    "german_both_ways": ExportTemplate("Von;Bis;Bezug (kWh);Lieferung (kWh)", DOTTED_DMY_FORMAT + ";{end:%d.%m.%Y %H:%M};{import:,kwh};{export:,kwh}"),
    "german_thousands": ExportTemplate("Zeitstempel;Leistung (W)", lambda fields: "{start:%d.%m.%Y %H:%M} Uhr;{0}".format(f"{fields['load'].kwh * 4000:,.1f}".translate({44: 46, 46: 44}), **fields), "load"),
    "german_a_and_b": ExportTemplate("Datum;von;bis;Wert [kWh]", lambda fields: "{start:%d.%m.%Y};{start:%H:%M}{0};{end:%H:%M};{load:,kwh}".format(" AB"[(fields["start"].utcoffset() != fields["start"].replace(fold=1 - fields["start"].fold).utcoffset()) * (1 + fields["start"].fold)].strip(), **fields), "load"),
    "polish": ExportTemplate("Data;Godzina;Energia pobrana [kWh];Energia oddana [kWh]", "{start:%Y-%m-%d};{slot};{import:,kwh};{export:,kwh}", step_minutes=60),
    "compact_timestamps": ExportTemplate("timestamp;A+ (kWh);A- (kWh);R+ (kvarh)", "{start:%Y%m%d%H%M};{import:kwh};{export:kwh};{gas:kwh}"),
    "compact_clock": ExportTemplate("DATE,TIME,KWH", "{start:%Y%m%d},{start.hour}{start:%M},{load:kwh}", "load"),
    "uci_household": ExportTemplate(
        "Date;Time;Global_active_power;Global_reactive_power;Voltage;Global_intensity;Sub_metering_1;Sub_metering_2",
        "{start.day}/{start.month}/{start.year};{start:%H:%M:%S};{load:kw};0.418;234.840;18.400;0.000;1.000", "load", options={"unit": "kW"},
    ),
    "with_calendar": ExportTemplate("datetime,load,hour,dayofweek,temp,holiday", "{start_iso},{load:kw},{start.hour},{start:%w},{gas:wh},0", "load", options={"unit": "kW"}),
    "utc_and_local": ExportTemplate("utc_timestamp,cet_cest_timestamp,load_kw", "{start_utc:%Y-%m-%dT%H:%M:%SZ},{start:%Y-%m-%dT%H:%M:%S%z},{load:kw}", "load"),
    "short_offset": ExportTemplate("dataid,local_15min,grid,leg1v", lambda fields: f"661,{fields['start']:%Y-%m-%d %H:%M:%S%z}"[:-2] + f",{fields['net']:kw},121.3", timezone=NEW_YORK, options={"unit": "kW"}),
    "clock_first": ExportTemplate("Time,Energy (Wh)", "{start:%H:%M %d/%m/%Y},{load:wh}", "load"),
    "spaces": ExportTemplate("date        time   power_kw", "{start:%Y-%m-%d  %H:%M}  {load:kw}", "load"),
    "counter_and_usage": ExportTemplate("Timestamp,Meter reading (kWh),Usage (kWh)", "{start_iso},{load:today},{load:kwh}", "load"),
    "no_header": ExportTemplate("", "{start_iso},{load:kw}", "load", options={"unit": "kW"}),
    "time_in_parts": ExportTemplate("Year,Month,Day,Hour,Minute,Demand (kW)", "{start.year},{start.month},{start.day},{start.hour},{start.minute},{load:kw}", "load"),
    "day_rows_numbered": DayPerRowTemplate("Site Id,Date,Total kWh" + _format_slot_headers(30, ",HH{slot:02}"), "S1,{start:%d/%m/%Y},31.2", ",{load:kwh}"),
    "day_rows_ends": DayPerRowTemplate("NMI,Date,Unit" + _format_slot_headers(30, ",{start:%H:%M}", 1), "4103000001,{start:%d/%m/%Y},kWh", ",{load:kwh}"),
    "day_rows_ranges": DayPerRowTemplate("Datum" + _format_slot_headers(60, ";{start:%H}-{end:%H}"), "{start:%d.%m.%Y}", ";{load:,kwh}", step_minutes=60, options=KWH_OPTIONS),
    "day_rows_twelve_hours": DayPerRowTemplate("Date" + _format_slot_headers(60, ",{start:%I:%M %p} kWh Usage"), "{start:%m/%d/%Y}", ",{load:kwh}", step_minutes=60, timezone=NEW_YORK),
    "day_rows_compact": DayPerRowTemplate("DATA" + _format_slot_headers(15, ";ea{slot}"), "{start:%Y%m%d}", ";{load:,kwh}", step_minutes=15, options=KWH_OPTIONS),
}  # fmt: skip

LOGGER_EXPORTS = {
    "homewizard": ExportTemplate(
        "time,Import T1 kWh,Import T2 kWh,Export T1 kWh,Export T2 kWh,L1 max W,L2 max W,L3 max W",
        "{start:%Y-%m-%d %H:%M},{import_day:total},{import_night:total},{export_day:total},{export_night:total},{load:w},{gas:w},12",
    ),
    "dsmr_reader": ExportTemplate(
        "Hour Start,Electricity 1 (Dutch users: low tariff),Electricity 2 (Dutch users: normal tariff),"
        "Electricity 1 Returned (Dutch users: low tariff),Electricity 2 Returned (Dutch users: normal tariff),Gas",
        "{start_iso},{import_night:kwh},{import_day:kwh},{export_night:kwh},{export_day:kwh},{gas:kwh}", step_minutes=60,
    ),
    "dsmr_api": ExportTemplate(
        "timestamp,electricity_delivered_1,electricity_returned_1,electricity_delivered_2,electricity_returned_2",
        "{start_iso},{import_day:total},{export_day:total},{import_night:total},{export_night:total}", options=KWH_OPTIONS,
    ),
    "shelly": ExportTemplate(
        "Date/time UTC,Active energy Wh,Returned energy Wh,Min V,Max V", "{start_utc:%Y-%m-%d %H:%M},{import:wh},{export:wh},229.1,233.4", step_minutes=10
    ),
    "shelly_phases": ExportTemplate(
        "timestamp,a_total_act_energy,a_total_act_ret_energy,a_max_act_power,a_avg_voltage,b_total_act_energy,"
        "b_total_act_ret_energy,b_max_act_power,b_avg_voltage,c_total_act_energy,c_total_act_ret_energy",
        "{start_unix},{import_day:wh},{export_day:wh},{load:w},231.2,{import_night:wh},{export_night:wh},{load:w},230.1,0,0", step_minutes=5,
    ),
    "emporia": ExportTemplate(
        "Time Bucket (America/New_York),Home-Mains_A (kWhs),Home-Mains_B (kWhs),Home-Fridge (kWhs),Home-Oven (kWhs),Home-Dryer (kWhs)",
        "{start:%m/%d/%Y %H:%M:%S},{load_50pct:kwh},{load_50pct:kwh},{gas:kwh},0,{load_30pct:kwh}", "load", timezone=NEW_YORK,
    ),
    "grafana": ExportTemplate('sep=,\n"Time","Grid power"', lambda fields: f"{fields['start']:%Y-%m-%d %H:%M:%S}," + (f"{fields['load']:kw} kW" if fields["load"].kwh > 0.25 else f"{fields['load']:w} W"), "load"),
    "influx": ExportTemplate(
        "#group,false,false,true,true,false,false,true,true\n#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,"
        "dateTime:RFC3339,double,string,string\n#default,mean,,,,,,,\n,result,table,_start,_stop,_time,_value,_field,_measurement",
        ",,0,2024-01-01T00:00:00Z,2024-12-01T00:00:00Z,{start_utc:%Y-%m-%dT%H:%M:%SZ},{load:w},value,W", "load",
    ),
    "home_assistant": ExportTemplate(
        "entity_id,state,last_changed", "sensor.house_power,{load:w},{start_utc:%Y-%m-%dT%H:%M:%S}.123Z", "load", options={"unit": "W"}
    ),
    "phases": ExportTemplate("time,P L1 (W),P L2 (W),P L3 (W),U L1 (V),I L1 (A)", "{start_unix}000,{load_30pct:w},{load_30pct:w},{load_40pct:w},231.5,2.1", "load"),
    "phases_and_total": ExportTemplate("time,Power L1 [W],Power L2 [W],Power L3 [W],Power total [W]", "{start_iso},{load_30pct:w},{load_30pct:w},{load_40pct:w},{load:w}", "load"),
    "egauge": ExportTemplate('"Date & Time","Usage [kWh]","Generation [kWh]","Grid [kWh]"', "{start_unix},{load:total},{pv:total},{net:total}", "load", newest_first=True),
    "powerpal": ExportTemplate("datetime_utc,datetime_local,watt_hours,cost_dollars,is_peak", "{start_utc:%Y-%m-%d %H:%M:%S}," + ISO_FORMAT + ",{load:wh},0.01,false", "load", 5, SYDNEY),
    "p1_monitor": ExportTemplate(
        "TIMESTAMP,VERBR_KWH_181,VERBR_KWH_182,GELVR_KWH_281,GELVR_KWH_282,VERBR_KWH_X,GELVR_KWH_X,TARIEFCODE,VERBR_GAS_2421",
        ISO_FORMAT + ",{import_day:total},{import_night:total},{export_day:total},{export_night:total},0,0,P,{gas:total}", step_minutes=60,
    ),
    "long_measures": ExportTemplate("time,variable,value,unit", "{start_iso},voltage,231.5,V\n{start_iso},active_power,{load:w},W\n{start_iso},current,2.5,A", "load"),
    "home_assistant_meter": ExportTemplate(
        "entity_id,state,last_changed", _build_two_row_template("sensor.grid_", "import_kwh,{import:total},{start_iso}", "export_kwh,{export:total},{start_iso}"), step_minutes=60
    ),
    "tariff_rows_and_total": ExportTemplate("Start,Tariff,kWh", "{start_iso},Peak,{import_day:kwh}\n{start_iso},Off-peak,{import_night:kwh}\n{start_iso},Total,{import:kwh}", "import"),
    "energy_per_hour": ExportTemplate("Tid;Last (kWh/h)", DOTTED_DMY_FORMAT + ";{load:,kw}", "load"),
    "last_second": ExportTemplate("Date,Time,kWh", "{last_minute:%d/%m/%Y,%H:%M}:59,{load:kwh}", "load", 30),
    "dutch_months": ExportTemplate("Periode;Verbruik (kWh)", lambda fields: "za {start.day} {0} {start:%Y %H:%M};{load:,kwh}".format({3: "mrt.", 4: "apr.", 6: "jun.", 10: "okt."}[fields["start"].month], **fields), "load"),
    "spanish_clock": ExportTemplate("Fecha;Consumo (Wh)", lambda fields: f"{fields['start']:%d/%m/%Y %I:%M} {'ap'[fields['start'].hour // 12]}. m.;{fields['load']:wh}", "load", 60, MADRID),
    "two_header_rows": ExportTemplate("Meter,Main,Main\nTime,Import,Export\n,kWh,kWh", "{start_iso},{import:kwh},{export:kwh}"),
    "hour_ranges": ExportTemplate("Fecha;Hora;Consumo (kWh)", lambda fields: "{start:%d/%m/%Y};{start.hour}-{0};{load:,kwh}".format(fields["start"].hour + 1, **fields), "load", 60, MADRID),
    "date_once_a_day": ExportTemplate("Date;Time;kWh", lambda fields: "{0};{start:%H:%M};{load:kwh}".format(f"{fields['start']:%d/%m/%Y}" * (fields["slot"] == 1), **fields), "load"),
    "midnight_under_its_day": ExportTemplate("Datum;Zeit;kW", "{start:%d.%m.%Y};{end:%H:%M};{load:,kw}", "load"),
    "timestamps_to_24": ExportTemplate("Zeitpunkt;Wirkarbeit (kWh)", "{start:%d.%m.%Y} {end_24h};{load:,kwh}", "load"),
    "quarter_of_hour": ExportTemplate("Date,Hour,Interval,MW", lambda fields: "{start:%Y-%m-%d},{0},{1},{load:mw}".format(fields["start"].hour + 1, fields["start"].minute // 15 + 1, **fields), "load", timezone=NEW_YORK),
    "hour_and_minute": ExportTemplate("Date,Hour,Minute,kWh", "{start:%Y-%m-%d},{start.hour},{start.minute},{load:kwh}", "load"),
    "smappee": ExportTemplate("Timestamp;Consumption [W];Solar [W];Always on [W]", DMY_FORMAT + ";{load:w};{pv:w};120", "load", 5),
    "jitter": ExportTemplate("Time,Power (W)", lambda fields: f"{fields['start_utc'] + timedelta(seconds=fields['index'] * 7 % 23 - 8):%Y-%m-%dT%H:%M:%S}Z,{fields['load']:w}", "load", 5),
    "givenergy": ExportTemplate(
        '{"data": [', '{{"time": "{start_utc:%Y-%m-%dT%H:%M:%SZ}", "status": "NORMAL", "power": {{"solar": {{"power": {pv:w}, "arrays": [{{"array": 1, "power": 3}}]}}, '
        '"grid": {{"voltage": 240.1, "power": {net:-w}}}, "consumption": {{"power": {load:w}}}}}}}', step_minutes=5, options={"unit": "W"}, footer="]}", row_separator=",",
    ),
    "json_by_timestamp": ExportTemplate('{"result": {"watts": {', '"' + "{start_iso}" + '": {load:w}', "load", footer="}}}", row_separator=","),
    "myenergi": ExportTemplate(
        "Timestamp,Net Grid Import (Wh),Net Grid Export (Wh),Total Generation (Wh),Diverter Energy (L1) (Wh)",
        "{start_utc:%Y-%m-%dT%H:%M:%S.000Z},{import:wh},{export:wh},{pv:wh},0", step_minutes=60,
    ),
    "spreadsheet_days": ExportTemplate("Date,Load kW", lambda fields: f"{25569 + fields['start'].replace(tzinfo=UTC).timestamp() / 86400:.6f},{fields['load']:kw}", "load"),
    "pandas_index": ExportTemplate(",ds,unique_id,y", "{index},{start_iso},a,{load:kw}", "load", options={"unit": "kW"}),
    "octopus_api": ExportTemplate('{"count": 144, "next": null, "results": [', '{{"consumption": {load:kwh}, "interval_start": "{start_iso}", "interval_end": "{end_iso}"}}', "load", 30, LONDON, KWH_OPTIONS, "]}", True, ","),
    "tibber_api": ExportTemplate(
        '{"data": {"viewer": {"homes": [{"consumption": {"nodes": [',
        '{{"from": "{start_iso}", "to": "{end_iso}", "cost": 0.1, "unitPrice": 0.3, "consumption": {load:kwh}, "consumptionUnit": "kWh"}}',
        "load", 60, footer="]}}]}}}", row_separator=",",
    ),
    "json_lines": ExportTemplate("", '{{"ts": {start_unix}, "power_w": {load:w}}}', "load"),
    "json_pairs": ExportTemplate("[", "[{start_unix}000, {load:w}]", "load", options={"unit": "W"}, footer="]", row_separator=","),
}  # fmt: skip

INVERTER_EXPORTS = {
    "enphase": ExportTemplate("Date/Time,Energy Produced (Wh)", "{start:%Y-%m-%d %H:%M:%S %z},{pv:wh}", "pv", footer='Total,"61,234"\n'),
    "enphase_meters": ExportTemplate(
        "Date/Time,Energy Produced (Wh),Energy Consumed (Wh),Exported to Grid (Wh),Imported from Grid (Wh)",
        MDY_FORMAT + ",{pv:wh},{load:wh},{export:wh},{import:wh}", options={"kind": "load"},
    ),
    "solaredge_csv": ExportTemplate("Time,Consumption (W),System Production (W),Self Consumption (W),Export (W),Import (W)", DMY_FORMAT + ',"{load:w}","{pv:w}","{self_consumption:w}","{export:w}","{import:w}"', "pv", options=PV_OPTIONS),
    "solaredge_power": ExportTemplate('{"power": {"timeUnit": "QUARTER_OF_AN_HOUR", "unit": "W", "measuredBy": "INVERTER", "values": [', '{{"date": "' + ISO_FORMAT + '", "value": {pv:w}}}', "pv", footer="]}}", row_separator=","),
    "fronius": ExportTemplate(
        "Datum und Uhrzeit,Energie | Symo 8.2-3-M (1),Energie MPP1 | Symo 8.2-3-M (1),Spezifischer Ertrag | Symo 8.2-3-M (1),PV Produktion\n"
        "[dd.MM.yyyy HH:mm],[Wh],[Wh],[kWh/kWp],[Wh]",
        DOTTED_DMY_FORMAT + ",{pv:wh},{pv_50pct:wh},{gas:kwh},{pv:wh}", "pv", 5,
    ),
    "fronius_balance": ExportTemplate(
        "Date and time,Consumed directly,Consumption,Energy from grid,Energy to grid,PV production\n"
        "[dd.MM.yyyy HH:mm],[Wh],[Wh],[Wh],[Wh],[Wh]",
        DOTTED_DMY_FORMAT + ",{self_consumption:wh},{load:wh},{import:wh},{export:wh},{pv:wh}", step_minutes=5,
    ),
    "sma_two_inverters": ExportTemplate(
        "sep=;\nVersion CSV1|Tool SE|Linebreaks CR/LF|Delimiter semicolon|Decimalpoint comma|Precision 3\n\n"
        ";SN: 21001;SN: 21001;SN: 21002;SN: 21002\n;SB 3000;SB 3000;SB 3000;SB 3000\n;21001;21001;21002;21002\n"
        ";Gesamtertrag;Leistung;Gesamtertrag;Leistung\n;Counter;Analog;Counter;Analog\ndd.MM.yyyy HH:mm:ss;kWh;kW;kWh;kW",
        lambda fields: "{end:%d.%m.%Y %H:%M:%S};{pv_50pct:,total};{pv_50pct:,kw};{pv_50pct:,total};{pv_50pct:,kw}".format(**fields), "pv", 5,
    ),
    "growatt": ExportTemplate(
        "Serial number,Time,Status,Vpv1(V),Ipv1(A),Ppv1(W),Vpv2(V),Ppv2(W),Ppv(W),VacR(V),IacR(A),Fac(Hz),Pac(W),PacR(W),"
        "Temperature(℃),Eac_today(kWh),Eac_total(kWh),T_total(h)",
        "ABC1234567," + ISO_FORMAT + ",Normal,310.2,2.1,{pv_50pct:w},305.1,{pv_50pct:w},{load:w},231.1,4.2,50.01,{pv:w},{pv:w},35.1,{pv:today},{pv:total},{index}",
        "pv", 5, newest_first=True,
    ),
    "huawei": ExportTemplate(
        "Plant Report_Home\nStatistical Period,Global Irradiation (kWh/㎡),Average Temperature(°C),Theoretical Yield (kWh),"
        "PV Yield (kWh),Inverter Yield (kWh),Export (kWh),Import (kWh),Loss Due to Export Limitation (kWh),Revenue (€)",
        lambda fields: "{start:%Y-%m-%d %H:%M:%S}{0},,,{load:kwh},{pv:kwh},{pv:kwh},{export:kwh},{import:kwh},0,0.12".format(" DST" * bool(fields["start"].dst()), **fields),
        "pv", 60, options=PV_OPTIONS,
    ),
    "huawei_inverter": ExportTemplate(
        "Site Name,Management Domain,ManageObject,Start Time,Active power(kW),Daily energy(kWh),Total input power(kW),"
        "Grid frequency(Hz),Inverter status,Total yield(kWh)",
        "Home,/Installer,Inverter-1," + ISO_FORMAT + ",{pv:kw},{pv:today},{load:kw},50.0,Grid connected,{pv:total}", "pv", 5,
    ),
    "solarman": ExportTemplate(
        "Plant Name,Updated Time,Time Zone,Production Power(W),Consumption Power(W),Grid Power(W),Purchasing Power(W),"
        "Feed-in Power(W),Battery Power(W),SoC(%)",
        "Home,{start:%Y/%m/%d %H:%M},UTC+01:00,{pv:w},{load:w},{net:-w},{import:-w},{export:w},0,55", step_minutes=5, options={"kind": "load"},
    ),
    "solax": ExportTemplate(
        "Update time,Daily PV Yield(kWh),Daily inverter output (kWh),Daily exported energy(kWh),Daily imported energy(kWh),"
        "Total PV Power(W),AC output power (W),Export power(W)",
        ISO_FORMAT + ".,{pv:today},{pv:today},{export:today},{import:today},{load:w},{pv:w},{net:-w}", "pv", 5, options=PV_OPTIONS,
    ),
    "sungrow": ExportTemplate("Time,PV(W),Battery(W),Grid(W),Load(W)", ISO_FORMAT + ",{pv:w},0,{net:w},{load:w}", step_minutes=5, options={"kind": "load"}),
    "goodwe": ExportTemplate("Time,PV(W),SOC(%),Battery(W),Meter(W),Load(W)", "{start:%d.%m.%Y %H:%M:%S},{pv:w},50,0,{net:-w},{load:w}", "pv", 5, options=PV_OPTIONS),
    "tesla": ExportTemplate(
        "Date time,Home (kW),Solar (kW),Powerwall (kW),Grid (kW),Energy Remaining (%)", "{start_iso},{load:kw},{pv:kw},0,{net:kw},80", step_minutes=5, options={"kind": "load"}
    ),
    "senec": ExportTemplate(
        "Uhrzeit;Netzbezug [kW];Netzeinspeisung [kW];Stromverbrauch [kW];Akkubeladung [kW];Akkuentnahme [kW];"
        "Stromerzeugung [kW];Akku Spannung [V]",
        "{start:%d.%m.%Y %H:%M:%S};{import:,kw};{export:,kw};{load:,kw};0;0;{pv:,kw};52,1", step_minutes=5,
    ),
    "victron": ExportTemplate(
        "timestamp,Solar Yield (delta),Grid to consumers,PV to consumers,PV to grid\nEurope/Brussels (+01:00),kWh,kWh,kWh,kWh",
        ISO_FORMAT + ",{pv:kwh},{import:kwh},{self_consumption:kwh},{export:kwh}", "pv", options=PV_OPTIONS,
    ),
    "pvoutput": ExportTemplate("Date,Time,Energy (Wh),Efficiency,Power (W),Average (W)", "{start:%Y%m%d,%H:%M},{pv:today},0.5,{pv:w},{pv:w}", "pv", 5, newest_first=True),
    "solar_log": ExportTemplate("#Date;Time;INV;Pac;DaySum;Status;Error;Pdc1;Udc1;Temp;Uac", "{start:%d.%m.%y;%H:%M:%S};1;{pv:w};{pv:today};1;0;{load:w};310;35;231", "pv", 5, options={"unit": "W"}, newest_first=True),
    "kaggle_plant": ExportTemplate("DATE_TIME,PLANT_ID,DC_POWER,AC_POWER,DAILY_YIELD,TOTAL_YIELD", "{start:%d-%m-%Y %H:%M},4135001,{load:kw},{pv:kw},{pv:today},{pv:total}", "pv", options={"unit": "kW"}),
    "sbfspot": ExportTemplate(
        "sep=;\nVersion CSV1|Tool SBFspot3.9 (Linux)|Delimiter semicolon|Decimalpoint comma\n\n;;;;Watt;Amp;Watt;Watt;Watt;%;kWh;kWh;Hz;Status\n"
        "dd/MM/yyyy HH:mm:ss;DeviceName;DeviceType;Serial;Pdc1;Idc1;Pac1;PdcTot;PacTot;Efficiency;EToday;ETotal;Frequency;Condition",
        "{start:%d/%m/%Y %H:%M:%S};SN: 305000001;STP 5000TL;305000001;{load:,w};1,2;{pv_50pct:,w};{load:,w};{pv:,w};97,1;{pv:,today};{pv:,total};50,01;Ok", "pv", 5,
    ),
    "ennexos": ExportTemplate(
        "sep=;\nVersion;1\nLanguage;de-DE\nTime zone;Europe/Berlin\n\nZeitraum;Direktverbrauch [W];Netzbezug [W];Gesamtverbrauch [W];Netzeinspeisung [W];Gesamterzeugung [W]",
        '"{start:%d.%m.%Y %H.%M}";"{self_consumption:w}";"{import:w}";"{load:w}";"{export:w}";"{pv:w}"', "pv", options=PV_OPTIONS,
    ),
    "solaredge_details": ExportTemplate(
        '{"energyDetails": {"timeUnit": "HOUR", "unit": "Wh", "meters": [{"type": "SelfConsumption", "values": [{"date": "2024-06-19 00:00:00"}]}, {"type": "Production", "values": [',
        '{{"date": "' + ISO_FORMAT + '", "value": {pv:wh}}}', "pv", 60, footer="]}]}}", row_separator=",",
    ),
    "solaredge_inverters": ExportTemplate("Time,Inv1 Eac (Wh),Inv2 Eac (Wh)", DMY_FORMAT + ",{pv_50pct:wh},{pv_50pct:wh}", "pv"),
    "solis": ExportTemplate(
        "Number,Time,Working State,Alarm Code,DC Voltage PV1(V),DC Power PV1(W),AC Voltage R/U/A(V),AC Current R/U/A(A),Active Power(W),Today Yield(kWh),Total Yield(kWh)",
        lambda fields: "{index},{start:%d/%m/%Y %H:%M:%S} (UTC+0{0:.0f}:00),Normal,0,310,{load:w},231,2.1,{pv:w},{pv:today},{pv:total}".format(fields["start"].utcoffset().seconds / 3600, **fields), "pv", 5,
    ),
    "foxess": ExportTemplate(
        "time,pvPower(kW),generationPower(kW),feedinPower(kW),gridConsumptionPower(kW),loadsPower(kW),batChargePower(kW)",
        "{start:%Y-%m-%d %H:%M:%S %Z%z},{pv:kw},{pv:kw},{export:kw},{import:kw},{load:kw},0", step_minutes=5,
    ),
    "pvdaq": ExportTemplate("measured_on,ac_power__423,ac_current__427,dc_power__422,poa_irradiance__421,inverter_temp__432", ISO_FORMAT + ",{pv:w},2.1,{load:w},{pv:w},30.5", "pv", options={"unit": "W"}),
    "yield_counter": ExportTemplate("Zeitpunkt;Gesamtertrag [Wh]", DOTTED_DMY_FORMAT + ";{pv:total_wh}", "pv"),
    "negative_output": ExportTemplate("Timestamp,Generation (kW)", "{start_iso},{pv:-kw}", "pv"),
    "spanish": ExportTemplate("Fecha y hora;Producción (kWh);Irradiancia (W/m2)", DMY_FORMAT + ";{pv:,kwh};{pv:w}", "pv", 60, MADRID),
}  # fmt: skip

VENDOR_EXPORTS = PORTAL_EXPORTS | LOGGER_EXPORTS | INVERTER_EXPORTS
